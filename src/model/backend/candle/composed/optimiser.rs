//! Gradient norms and AdamW.

use anyhow::Result;
use candle_core::Tensor;

use super::ComposedOps;
use crate::model::backend::candle::ops::{AdamStepScalars, OptimiserOps};

impl OptimiserOps for ComposedOps {
    fn squared_norms(&self, grads: &[Tensor]) -> Result<Vec<f32>> {
        let sums: Result<Vec<Tensor>, _> = grads.iter().map(|grad| grad.sqr()?.sum_all()).collect();
        Ok(Tensor::stack(&sums?, 0)?.to_vec1()?)
    }

    fn adamw_step(
        &self,
        weight: &Tensor,
        grad: &Tensor,
        [exp_avg, exp_avg_sq]: &mut [Tensor; 2],
        scalars: AdamStepScalars,
    ) -> Result<Tensor> {
        let scale = |tensor: &Tensor, factor: f32| tensor * f64::from(factor);
        let lerp = |old: &Tensor, new: &Tensor, fraction: f32| {
            scale(old, 1.0 - fraction)? + scale(new, fraction)?
        };
        let grad = scale(&grad.reshape(exp_avg.shape())?, scalars.clip_coef)?;
        *exp_avg = lerp(exp_avg, &grad, scalars.one_minus_beta1)?;
        *exp_avg_sq = lerp(exp_avg_sq, &grad.sqr()?, scalars.one_minus_beta2)?;
        let denominator = exp_avg_sq
            .sqrt()?
            .affine(scalars.bias_correction2_sqrt.recip().into(), scalars.eps.into())?;
        let change = (scale(exp_avg, scalars.step_size)? / denominator)?;
        Ok((scale(weight, scalars.decay_factor)? - change.reshape(weight.shape())?)?)
    }
}
