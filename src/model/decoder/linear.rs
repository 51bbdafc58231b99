//! A projection with its optional bias and LoRA pair, and a norm: the parts that own weights.

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};

use super::{Loader, Pass, accumulate};
use crate::model::adapter::{Adapter, tensor_names};
use crate::model::backend::{Backend, DropoutMask, Precision};
use crate::model::config::Projection;
use crate::model::safetensors::Tensors;

pub struct Linear<B: Backend> {
    name: String,
    weight: B::Weight,
    bias: Option<B::Matrix>,
    lora: Option<Lora<B>>,
}

struct Lora<B: Backend> {
    a: B::Weight,
    /// Already multiplied by `scale`.
    b: B::Weight,
    scale: f64,
}

impl<B: Backend> Linear<B> {
    pub fn load(loader: &Loader<B>, projection: Projection) -> Result<Self> {
        let name = projection.name;
        let bias = projection.has_bias.then(|| loader.row(&format!("{name}.bias"))).transpose()?;
        Ok(Self { weight: loader.weight(&format!("{name}.weight"))?, bias, lora: None, name })
    }

    pub fn adapt(&mut self, backend: &B, adapter: &Adapter) -> Result<()> {
        let scale = adapter.scale();
        self.lora = match adapter.pair(&self.name) {
            Some((a, b)) => Some(Lora {
                a: backend.pack_weight(a, Precision::F32)?,
                b: backend.pack_weight(&(b * scale)?, Precision::F32)?,
                scale,
            }),
            None => None,
        };
        Ok(())
    }

    pub fn learns(&self, pass: &Pass<B>) -> bool {
        pass.all_weights || self.lora.is_some()
    }

    pub fn forward(
        &self,
        pass: &Pass<B>,
        x: &B::Matrix,
        onto: Option<B::Matrix>,
    ) -> Result<B::Matrix> {
        let backend = pass.backend;
        let mut y = backend.linear(x, &self.weight, onto)?;
        if let Some(bias) = &self.bias {
            y = backend.add_bias(y, bias)?;
        }
        let Some(lora) = &self.lora else { return Ok(y) };
        let dropped = self.dropped(pass, x)?;
        let narrow = backend.linear(dropped.as_ref().unwrap_or(x), &lora.a, None)?;
        backend.linear(&narrow, &lora.b, Some(y))
    }

    /// Adds the gradients of whatever learns here. `x` is needed only if something does.
    pub fn learn(
        &self,
        pass: &Pass<B>,
        x: Option<&B::Matrix>,
        dy: &B::Matrix,
        gradients: &mut Tensors,
    ) -> Result<()> {
        if !self.learns(pass) {
            return Ok(());
        }
        let backend = pass.backend;
        let x = x.with_context(|| format!("the input of {} was not kept", self.name))?;
        if pass.all_weights {
            accumulate(gradients, format!("{}.weight", self.name), backend.weight_grad(dy, x)?)?;
            if self.bias.is_some() {
                accumulate(
                    gradients,
                    format!("{}.bias", self.name),
                    backend.to_tensor(dy)?.sum(0)?,
                )?;
            }
        }
        let Some(lora) = &self.lora else { return Ok(()) };
        let dropped = self.dropped(pass, x)?;
        let x = dropped.as_ref().unwrap_or(x);
        let narrow = backend.linear(x, &lora.a, None)?;
        let d_narrow = backend.linear_backward(dy, &lora.b, None)?;
        let [a, b] = tensor_names(&self.name);
        accumulate(gradients, a, backend.weight_grad(&d_narrow, x)?)?;
        accumulate(gradients, b, (backend.weight_grad(dy, &narrow)? * lora.scale)?)
    }

    /// The gradient of the input.
    pub fn backward(
        &self,
        pass: &Pass<B>,
        dy: &B::Matrix,
        onto: Option<B::Matrix>,
    ) -> Result<B::Matrix> {
        let backend = pass.backend;
        let dx = backend.linear_backward(dy, &self.weight, onto)?;
        let Some(lora) = &self.lora else { return Ok(dx) };
        let d_narrow = backend.linear_backward(dy, &lora.b, None)?;
        match self.mask(pass) {
            Some(mask) => {
                backend.dropout(&backend.linear_backward(&d_narrow, &lora.a, None)?, mask, Some(dx))
            }
            None => backend.linear_backward(&d_narrow, &lora.a, Some(dx)),
        }
    }

    fn mask(&self, pass: &Pass<B>) -> Option<DropoutMask> {
        pass.dropout.map(|dropout| DropoutMask {
            rate: dropout.rate,
            seed: dropout.seed.derive(&self.name).bits(),
        })
    }

    fn dropped(&self, pass: &Pass<B>, x: &B::Matrix) -> Result<Option<B::Matrix>> {
        self.mask(pass).map(|mask| pass.backend.dropout(x, mask, None)).transpose()
    }
}

pub struct Norm<B: Backend> {
    name: String,
    gain: B::Matrix,
    epsilon: f32,
}

impl<B: Backend> Norm<B> {
    pub fn load(loader: &Loader<B>, name: String) -> Result<Self> {
        Ok(Self { gain: loader.row(&name)?, epsilon: loader.config.rms_norm_eps, name })
    }

    pub fn forward(&self, pass: &Pass<B>, x: &B::Matrix) -> Result<B::Matrix> {
        pass.backend.rms_norm(x, &self.gain, self.epsilon)
    }

    pub fn backward(
        &self,
        pass: &Pass<B>,
        x: &B::Matrix,
        dy: &B::Matrix,
        onto: B::Matrix,
        gradients: &mut Tensors,
    ) -> Result<B::Matrix> {
        let backend = pass.backend;
        if pass.all_weights {
            let dy = backend.to_tensor(dy)?;
            let ones =
                backend.to_matrix(&Tensor::ones((1, dy.dim(1)?), DType::F32, dy.device())?)?;
            let unit = backend.to_tensor(&backend.rms_norm(x, &ones, self.epsilon)?)?;
            accumulate(gradients, self.name.clone(), (unit * dy)?.sum(0)?)?;
        }
        backend.rms_norm_backward(x, &self.gain, self.epsilon, dy, onto)
    }
}

/// One norm, applied to each head apart.
pub struct HeadNorm<B: Backend> {
    norm: Norm<B>,
    heads: usize,
    width: usize,
}

impl<B: Backend> HeadNorm<B> {
    pub fn load(loader: &Loader<B>, name: String, heads: usize) -> Result<Self> {
        Ok(Self { norm: Norm::load(loader, name)?, heads, width: loader.config.attention.head_dim })
    }

    pub fn forward(&self, pass: &Pass<B>, x: &B::Matrix) -> Result<B::Matrix> {
        let by_head = self.norm.forward(pass, &pass.backend.reshape(x, self.width)?)?;
        pass.backend.reshape(&by_head, self.heads * self.width)
    }

    pub fn backward(
        &self,
        pass: &Pass<B>,
        x: &B::Matrix,
        dy: &B::Matrix,
        gradients: &mut Tensors,
    ) -> Result<B::Matrix> {
        let backend = pass.backend;
        let (x, dy) = (backend.reshape(x, self.width)?, backend.reshape(dy, self.width)?);
        let zeros = backend.zeros(pass.batch.tokens.len() * self.heads, self.width)?;
        backend
            .reshape(&self.norm.backward(pass, &x, &dy, zeros, gradients)?, self.heads * self.width)
    }
}
