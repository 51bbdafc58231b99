//! One transformer layer, forwards and backwards.

use anyhow::Result;

use super::linear::{HeadNorm, Linear, Norm};
use super::{Loader, Pass};
use crate::model::adapter::Adapter;
use crate::model::backend::{Backend, KvCache};
use crate::model::config::ModelConfig;
use crate::model::safetensors::Tensors;

pub struct Layer<B: Backend> {
    index: usize,
    attention_norm: Norm<B>,
    qkv: [Linear<B>; 3],
    /// Of the queries and of the keys, in Qwen3.
    head_norms: Option<[HeadNorm<B>; 2]>,
    output: Linear<B>,
    mlp_norm: Norm<B>,
    gate: Linear<B>,
    up: Linear<B>,
    down: Linear<B>,
}

/// What the backward pass needs and cannot cheaply compute again.
pub struct Tape<B: Backend> {
    pub input: B::Matrix,
    before_head_norms: Option<[B::Matrix; 2]>,
    qkv: [B::Matrix; 3],
    attended: Option<B::Matrix>,
    middle: B::Matrix,
    gate: B::Matrix,
    up: B::Matrix,
}

impl<B: Backend> Layer<B> {
    pub fn load(loader: &Loader<B>, index: usize) -> Result<Self> {
        let projections = loader.config.projections(index);
        let [q, k, v, output, gate, up, down] =
            projections.map(|shape| Linear::load(loader, shape));
        let [attention_norm, mlp_norm] =
            ModelConfig::norms(index).map(|name| Norm::load(loader, name));
        let head_norms = match loader.config.head_norms(index) {
            Some([q, k]) => Some([
                HeadNorm::load(loader, q, loader.config.attention.num_heads)?,
                HeadNorm::load(loader, k, loader.config.attention.num_kv_heads)?,
            ]),
            None => None,
        };
        Ok(Self {
            index,
            head_norms,
            attention_norm: attention_norm?,
            qkv: [q?, k?, v?],
            output: output?,
            mlp_norm: mlp_norm?,
            gate: gate?,
            up: up?,
            down: down?,
        })
    }

    pub fn adapt(&mut self, backend: &B, adapter: &Adapter) -> Result<()> {
        let rest = [&mut self.output, &mut self.gate, &mut self.up, &mut self.down];
        self.qkv.iter_mut().chain(rest).try_for_each(|linear| linear.adapt(backend, adapter))
    }

    pub fn learns(&self, pass: &Pass<B>) -> bool {
        let rest = [&self.output, &self.gate, &self.up, &self.down];
        self.qkv.iter().chain(rest).any(|linear| linear.learns(pass))
    }

    pub fn forward(
        &self,
        pass: &Pass<B>,
        attention: &mut B::KvCache,
        input: B::Matrix,
    ) -> Result<(B::Matrix, Tape<B>)> {
        let normed = self.attention_norm.forward(pass, &input)?;
        let [q, k, v] = self.qkv.each_ref().map(|linear| linear.forward(pass, &normed, None));
        let ([q, k], before_head_norms) = match (&self.head_norms, [q?, k?]) {
            (Some([of_q, of_k]), [q, k]) => {
                ([of_q.forward(pass, &q)?, of_k.forward(pass, &k)?], Some([q, k]))
            }
            (None, plain) => (plain, None),
        };
        let qkv = [attention.apply_rope(q, 1.0)?, attention.apply_rope(k, 1.0)?, v?];
        let attended = attention.attend(pass.batch, self.index, &qkv)?;
        let middle = self.output.forward(pass, &attended, Some(input.clone()))?;

        let normed = self.mlp_norm.forward(pass, &middle)?;
        let gate = self.gate.forward(pass, &normed, None)?;
        let up = self.up.forward(pass, &normed, None)?;
        let output =
            self.down.forward(pass, &pass.backend.swiglu(&gate, &up)?, Some(middle.clone()))?;

        let attended = self.output.learns(pass).then_some(attended);
        Ok((output, Tape { input, before_head_norms, qkv, attended, middle, gate, up }))
    }

    /// Adds this layer's gradients, and returns its input's if something `below` learns.
    pub fn backward(
        &self,
        pass: &Pass<B>,
        attention: &B::KvCache,
        tape: Tape<B>,
        dy: B::Matrix,
        below: bool,
        gradients: &mut Tensors,
    ) -> Result<Option<B::Matrix>> {
        let backend = pass.backend;
        let Tape { input, before_head_norms, qkv, attended, middle, gate, up } = tape;

        let activated = self.down.learns(pass).then(|| backend.swiglu(&gate, &up)).transpose()?;
        self.down.learn(pass, activated.as_ref(), &dy, gradients)?;
        let [d_gate, d_up] =
            backend.swiglu_backward(gate, up, &self.down.backward(pass, &dy, None)?)?;
        let mlp = [(&self.gate, &d_gate), (&self.up, &d_up)];
        learn_after_norm(pass, &self.mlp_norm, &middle, &mlp, gradients)?;
        let d_normed =
            self.up.backward(pass, &d_up, Some(self.gate.backward(pass, &d_gate, None)?))?;
        let d_middle = self.mlp_norm.backward(pass, &middle, &d_normed, dy, gradients)?;

        self.output.learn(pass, attended.as_ref(), &d_middle, gradients)?;
        let d_attended = self.output.backward(pass, &d_middle, None)?;
        let [dq, dk, dv] = attention.attend_backward(pass.batch, &qkv, &d_attended)?;
        let (mut dq, mut dk) = (attention.apply_rope(dq, -1.0)?, attention.apply_rope(dk, -1.0)?);
        if let Some(([of_q, of_k], [q, k])) = self.head_norms.as_ref().zip(before_head_norms) {
            (dq, dk) = (
                of_q.backward(pass, &q, &dq, gradients)?,
                of_k.backward(pass, &k, &dk, gradients)?,
            );
        }
        let [q, k, v] = &self.qkv;
        learn_after_norm(
            pass,
            &self.attention_norm,
            &input,
            &[(q, &dq), (k, &dk), (v, &dv)],
            gradients,
        )?;
        if !below {
            return Ok(None);
        }
        let d_normed = q.backward(pass, &dq, None)?;
        let d_normed = k.backward(pass, &dk, Some(d_normed))?;
        let d_normed = v.backward(pass, &dv, Some(d_normed))?;
        self.attention_norm.backward(pass, &input, &d_normed, d_middle, gradients).map(Some)
    }
}

/// Adds the gradients of the projections that read `norm(x)`, each paired with its output's.
fn learn_after_norm<B: Backend>(
    pass: &Pass<B>,
    norm: &Norm<B>,
    x: &B::Matrix,
    readers: &[(&Linear<B>, &B::Matrix)],
    gradients: &mut Tensors,
) -> Result<()> {
    let needed = readers.iter().any(|(linear, _)| linear.learns(pass));
    let normed = needed.then(|| norm.forward(pass, x)).transpose()?;
    readers.iter().try_for_each(|(linear, dy)| linear.learn(pass, normed.as_ref(), dy, gradients))
}
