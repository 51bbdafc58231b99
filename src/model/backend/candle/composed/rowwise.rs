//! The steps that work on each row by itself.

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_nn::ops;
use candle_nn::rotary_emb::rope_thd;

use super::{ComposedOps, add_optional};
use crate::model::backend::candle::ops::RowOps;
use crate::model::backend::{DropoutMask, gelu, rope_table_on_host};
use crate::model::batch::TokenBatch;
use crate::model::config::{Activation, Rope};

impl RowOps for ComposedOps {
    fn dropout(&self, x: &Tensor, mask: DropoutMask, add_to: Option<&Tensor>) -> Result<Tensor> {
        let (rows, columns) = x.dims2()?;
        let kept = (0..rows).flat_map(|row| mask.kept_in_row(row).take(columns)).map(u8::from);
        let kept = Tensor::from_iter(kept, &self.device)?
            .reshape((rows, columns))?
            .to_dtype(DType::F32)?;
        add_optional(((x * kept)? * f64::from(mask.keep_scale()))?, add_to)
    }

    fn rms_norm(
        &self,
        x: &Tensor,
        weight: &Tensor,
        eps: f32,
        add_to: Option<&Tensor>,
    ) -> Result<Tensor> {
        let y = ops::rms_norm(&x.reshape(((), weight.dim(1)?))?, &weight.squeeze(0)?, eps)?;
        add_optional(y.reshape(x.shape())?, add_to)
    }

    fn rms_norm_backward(
        &self,
        x: &Tensor,
        weight: &Tensor,
        eps: f32,
        dy: &Tensor,
        add_to: Option<&Tensor>,
    ) -> Result<Tensor> {
        let parts = x.reshape(((), weight.dim(1)?))?;
        let rms = (parts.sqr()?.mean_keepdim(1)? + f64::from(eps))?.sqrt()?;
        let normed = parts.broadcast_div(&rms)?;
        let d_normed = dy.reshape(parts.shape())?.broadcast_mul(weight)?;
        // Normalising removes the part of the gradient that only changes the row's length.
        let projection = normed.broadcast_mul(&(&d_normed * &normed)?.mean_keepdim(1)?)?;
        add_optional((d_normed - projection)?.broadcast_div(&rms)?.reshape(x.shape())?, add_to)
    }

    fn rope_table(&self, rope: &Rope, batch: &TokenBatch) -> Result<Tensor> {
        Ok(rope_table_on_host(rope, batch)?.to_device(&self.device)?)
    }

    fn apply_rope(
        &self,
        q: &Tensor,
        k: Option<&Tensor>,
        cos_sin: &Tensor,
        head_dim: usize,
        direction: f32,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let rotate = |x| apply_rope(x, cos_sin, head_dim, direction);
        Ok((rotate(q)?, k.map(rotate).transpose()?))
    }

    fn glu(&self, activation: Activation, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        let activated = match activation {
            Activation::Silu => gate.silu()?,
            Activation::Sigmoid => ops::sigmoid(gate)?,
            // candle's own `gelu` loses the small values of negative inputs.
            Activation::GeluTanh => (ops::sigmoid(&gelu_inner(gate)?)? * gate)?,
        };
        Ok((activated * up)?)
    }

    fn glu_backward(
        &self,
        activation: Activation,
        gate: &Tensor,
        up: &Tensor,
        dy: &Tensor,
    ) -> Result<[Tensor; 2]> {
        // SiLU and GELU are `gate * sigmoid(inner)`. For SiLU, `inner` is `gate` itself.
        let (inner, inner_grad) = match activation {
            Activation::Sigmoid => {
                let sigmoid = ops::sigmoid(gate)?;
                let d_up = (dy * &sigmoid)?;
                return Ok([((&d_up * up)? * (1.0 - sigmoid)?)?, d_up]);
            }
            Activation::Silu => (gate.clone(), None),
            Activation::GeluTanh => {
                let inner_grad =
                    gate.sqr()?.affine((3.0 * gelu::CUBIC).into(), gelu::LINEAR.into())?;
                (gelu_inner(gate)?, Some(inner_grad))
            }
        };
        let sigmoid = ops::sigmoid(&inner)?;
        let activated = (gate * &sigmoid)?;
        let mut through_sigmoid = (&activated * (1.0 - &sigmoid)?)?;
        if let Some(inner_grad) = inner_grad {
            through_sigmoid = (through_sigmoid * inner_grad)?;
        }
        Ok([((dy * up)? * (sigmoid + through_sigmoid)?)?, (dy * activated)?])
    }

    fn softcap(&self, x: &Tensor, cap: f32) -> Result<Tensor> {
        Ok(((x / f64::from(cap))?.tanh()? * f64::from(cap))?)
    }

    fn softcap_backward(&self, y: &Tensor, cap: f32, dy: &Tensor) -> Result<Tensor> {
        Ok((dy * (1.0 - (y / f64::from(cap))?.sqr()?)?)?)
    }
}

fn apply_rope(x: &Tensor, cos_sin: &Tensor, head_dim: usize, direction: f32) -> Result<Tensor> {
    let (tokens, rotary_dim) = cos_sin.dims2()?;
    let pairs = rotary_dim / 2;
    let cos = cos_sin.narrow(1, 0, pairs)?.contiguous()?;
    let sin = (cos_sin.narrow(1, pairs, pairs)? * f64::from(direction))?;
    let heads = x.reshape((1, tokens, (), head_dim))?;
    let mut rotated = rope_thd(&heads.narrow(3, 0, rotary_dim)?.contiguous()?, &cos, &sin)?;
    if rotary_dim < head_dim {
        let rest = heads.narrow(3, rotary_dim, head_dim - rotary_dim)?.contiguous()?;
        rotated = Tensor::cat(&[rotated, rest], 3)?;
    }
    Ok(rotated.reshape(x.shape())?)
}

/// Returns the argument of the sigmoid in GELU's tanh approximation.
fn gelu_inner(x: &Tensor) -> Result<Tensor> {
    Ok((x * x.sqr()?.affine(gelu::CUBIC.into(), gelu::LINEAR.into())?)?)
}
