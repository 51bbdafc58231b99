//! AdamW with gradient clipping, as PyTorch computes them. Weights and moments are f32.
//!
//! For each element, at step `t` counted from 1:
//!
//! ```text
//! grad       *= min(1, max_grad_norm / (the norm of its group's gradient + 1e-6))
//! exp_avg    += (1 - beta1) * (grad - exp_avg)
//! exp_avg_sq += (1 - beta2) * (grad² - exp_avg_sq)
//! denominator = sqrt(exp_avg_sq) / sqrt(1 - beta2^t) + EPS
//! weight      = weight * (1 - lr * weight_decay) - lr / (1 - beta1^t) * exp_avg / denominator
//! ```
//!
//! candle's own AdamW is not used: it skips a missing gradient without an error, and hides its state.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;

use crate::model::safetensors::Tensors;
use crate::model::{AdamStepScalars, TensorOps};

const EPS: f32 = 1e-8;

/// The hyperparameters of AdamW, apart from the learning rate.
#[derive(Clone, Copy)]
pub struct AdamWConfig {
    pub betas: [f64; 2],
    pub weight_decay: f64,
    /// A `max_grad_norm` of 0 turns clipping off.
    pub max_grad_norm: f64,
}

/// The optimiser's state. It must be given the same weights in the same order at every step.
pub struct AdamW {
    config: AdamWConfig,
    steps: i32,
    moments: AdamMoments,
}

/// The `[exp_avg, exp_avg_sq]` of each weight, in the order of the weights. The first step makes them.
enum AdamMoments {
    /// The moments are in main memory, a pair for each element, for one fused pass.
    Host(Vec<Vec<[f32; 2]>>),
    /// The moments are two flat tensors on a device, so no weight or gradient has to leave it.
    Device(Arc<dyn TensorOps>, Vec<[Tensor; 2]>),
}

/// Weights that share a learning rate, and whose gradients are clipped together.
pub struct ParamGroup<'a> {
    pub weights: &'a mut Tensors,
    pub lr: f64,
}

/// One weight, with the learning rate and the index of its [`ParamGroup`].
struct Param<'a> {
    weight: &'a mut Tensor,
    lr: f64,
    group: usize,
}

impl AdamW {
    /// Returns an optimiser that works in main memory.
    pub fn on_host(config: AdamWConfig) -> Self {
        Self { config, steps: 0, moments: AdamMoments::Host(vec![]) }
    }

    /// Returns an optimiser that works on the device of `ops`.
    pub fn on_device(config: AdamWConfig, ops: Arc<dyn TensorOps>) -> Self {
        Self { config, steps: 0, moments: AdamMoments::Device(ops, vec![]) }
    }

    /// Returns the state for a checkpoint. Both forms of the optimiser interleave the two moments in
    /// it, so a stage can resume on another device.
    pub fn state(&self) -> Result<Tensors> {
        let interleaved: Result<Vec<Tensor>, _> = match &self.moments {
            AdamMoments::Host(moments) => moments
                .iter()
                .map(|pairs| Tensor::new(pairs.as_flattened(), &Device::Cpu))
                .collect(),
            AdamMoments::Device(_, moments) => moments
                .iter()
                .map(|[exp_avg, exp_avg_sq]| {
                    // The device may have no room for the pair, and candle's copies there count in 32 bits.
                    let pair =
                        [exp_avg.to_device(&Device::Cpu)?, exp_avg_sq.to_device(&Device::Cpu)?];
                    Tensor::stack(&pair, 1)?.flatten_all()
                })
                .collect(),
        };
        let mut state = Tensors::new();
        for (index, tensor) in interleaved?.into_iter().enumerate() {
            // The index is padded so that the names sort in the order of the weights.
            state.insert(format!("moments.{index:08}"), tensor);
        }
        state.insert("steps".to_owned(), Tensor::new(self.steps as u32, &Device::Cpu)?);
        Ok(state)
    }

    /// Loads what `state` returned, into an optimiser that has taken no step.
    pub fn restore(&mut self, mut state: Tensors) -> Result<()> {
        let steps = state.remove("steps").context("the checkpoint has no optimiser state")?;
        self.steps = steps.to_scalar::<u32>()? as i32;
        for interleaved in state.into_values() {
            match &mut self.moments {
                AdamMoments::Host(moments) => {
                    moments.push(to_flat_vec(&interleaved)?.as_chunks().0.to_vec());
                }
                AdamMoments::Device(ops, moments) => {
                    let pairs = interleaved.reshape(((), 2))?;
                    let upload = |index| {
                        pairs.get_on_dim(1, index)?.force_contiguous()?.to_device(ops.device())
                    };
                    moments.push([upload(0)?, upload(1)?]);
                }
            }
        }
        Ok(())
    }

    /// Updates every weight of `groups` from the gradient of the same name.
    ///
    /// Each group is clipped by its own norm. Returns the first group's norm before clipping.
    pub fn step<'a>(
        &mut self,
        groups: impl IntoIterator<Item = ParamGroup<'a>>,
        mut grads_by_name: Tensors,
    ) -> Result<f64> {
        let mut params = vec![];
        let mut grads = vec![];
        for (group, ParamGroup { weights, lr }) in groups.into_iter().enumerate() {
            for (name, weight) in weights {
                let grad = grads_by_name.remove(name);
                grads.push(grad.with_context(|| format!("`{name}` got no gradient"))?);
                params.push(Param { weight, lr, group });
            }
        }
        self.steps += 1;
        match &mut self.moments {
            AdamMoments::Host(moments) => {
                step_on_host(self.config, self.steps, params, grads, moments)
            }
            AdamMoments::Device(ops, moments) => {
                step_on_device(&**ops, self.config, self.steps, params, grads, moments)
            }
        }
    }
}

/// Takes step number `step` in main memory, a weight to a thread. Returns the first group's norm.
fn step_on_host(
    config: AdamWConfig,
    step: i32,
    params: Vec<Param>,
    grads: Vec<Tensor>,
    moments: &mut Vec<Vec<[f32; 2]>>,
) -> Result<f64> {
    let grads: Vec<Vec<f32>> =
        grads.into_iter().map(|grad| to_flat_vec(&grad)).collect::<Result<_>>()?;
    // These are collected before they are summed, so that the threads cannot change the sum's order.
    let squared_norms: Vec<f64> =
        grads.par_iter().map(|grad| grad.iter().map(|&g| f64::from(g).powi(2)).sum()).collect();
    let norms = group_norms(&params, &squared_norms)?;
    moments.extend(grads[moments.len()..].iter().map(|grad| vec![[0.0; 2]; grad.len()]));
    (params, grads, moments).into_par_iter().try_for_each(|(param, grad, moments)| {
        let scalars = step_scalars(config, step, &param, norms[param.group]);
        update_on_host(scalars, param.weight, grad, moments)
    })?;
    Ok(norms[0])
}

/// Takes step number `step` on a device. Returns the first group's norm.
///
/// A weight in main memory, such as one of PPO's critic, is sent there and back.
fn step_on_device(
    ops: &dyn TensorOps,
    config: AdamWConfig,
    step: i32,
    params: Vec<Param>,
    grads: Vec<Tensor>,
    moments: &mut Vec<[Tensor; 2]>,
) -> Result<f64> {
    let on_device = |tensor: &Tensor| tensor.to_device(ops.device())?.contiguous();
    let grads: Vec<Tensor> =
        grads.into_iter().map(|grad| on_device(&grad)).collect::<Result<_, _>>()?;
    let squared_norms = Vec::from_iter(ops.squared_norms(&grads)?.into_iter().map(f64::from));
    let norms = group_norms(&params, &squared_norms)?;
    for (index, (param, grad)) in params.into_iter().zip(grads).enumerate() {
        if moments.len() == index {
            let zeros = || Tensor::zeros(grad.elem_count(), DType::F32, ops.device());
            moments.push([zeros()?, zeros()?]);
        }
        let scalars = step_scalars(config, step, &param, norms[param.group]);
        let updated =
            ops.adamw_step(&on_device(param.weight)?, &grad, &mut moments[index], scalars)?;
        *param.weight = updated.to_device(param.weight.device())?;
    }
    Ok(norms[0])
}

/// Returns the norm of each group's gradient, from the squared norm of each weight's.
fn group_norms(params: &[Param], squared_norms: &[f64]) -> Result<Vec<f64>> {
    let num_groups = params.last().map_or(1, |param| param.group + 1);
    let mut sums = vec![0.0; num_groups];
    for (param, squared_norm) in params.iter().zip(squared_norms) {
        sums[param.group] += squared_norm;
    }
    let norms: Vec<f64> = sums.into_iter().map(f64::sqrt).collect();
    ensure!(norms.iter().all(|norm| norm.is_finite()), "the gradient is not a number; lower `lr`");
    Ok(norms)
}

fn step_scalars(config: AdamWConfig, step: i32, param: &Param, group_norm: f64) -> AdamStepScalars {
    let AdamWConfig { betas: [beta1, beta2], weight_decay, max_grad_norm } = config;
    let max_norm = if max_grad_norm > 0.0 { max_grad_norm } else { f64::INFINITY };
    let bias_correction1 = 1.0 - beta1.powi(step);
    let bias_correction2 = 1.0 - beta2.powi(step);
    // Norm weights and biases do not decay, as in transformers' trainer.
    let decays = param.weight.rank() > 1;
    AdamStepScalars {
        clip_coef: (max_norm / (group_norm + 1e-6)).min(1.0) as f32,
        step_size: (param.lr / bias_correction1) as f32,
        decay_factor: if decays { (1.0 - param.lr * weight_decay) as f32 } else { 1.0 },
        one_minus_beta1: (1.0 - beta1) as f32,
        one_minus_beta2: (1.0 - beta2) as f32,
        bias_correction2_sqrt: bias_correction2.sqrt() as f32,
        eps: EPS,
    }
}

fn update_on_host(
    scalars: AdamStepScalars,
    weight: &mut Tensor,
    grad: Vec<f32>,
    moments: &mut [[f32; 2]],
) -> Result<()> {
    let mut values = to_flat_vec(weight)?;
    for ((value, grad), [exp_avg, exp_avg_sq]) in values.iter_mut().zip(grad).zip(moments) {
        let grad = grad * scalars.clip_coef;
        *exp_avg += scalars.one_minus_beta1 * (grad - *exp_avg);
        *exp_avg_sq += scalars.one_minus_beta2 * (grad * grad - *exp_avg_sq);
        let denominator = exp_avg_sq.sqrt() / scalars.bias_correction2_sqrt + scalars.eps;
        *value = *value * scalars.decay_factor - scalars.step_size * *exp_avg / denominator;
    }
    *weight = Tensor::from_vec(values, weight.shape(), weight.device())?;
    Ok(())
}

fn to_flat_vec(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.flatten_all()?.to_vec1()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::tests::{assert_close, device_ops, random_tensor};

    fn random_tensors(seed: usize) -> Tensors {
        Tensors::from([
            ("gain".to_owned(), random_tensor(&format!("gain{seed}"), &[5])),
            ("matrix".to_owned(), random_tensor(&format!("matrix{seed}"), &[3, 4])),
            ("wide".to_owned(), random_tensor(&format!("wide{seed}"), &[3, 1501])),
        ])
    }

    /// Takes three steps with `first`, and three more with `second` from the saved state.
    fn train(
        first: impl Fn(AdamWConfig) -> AdamW,
        second: impl Fn(AdamWConfig) -> AdamW,
    ) -> Vec<f32> {
        let config = AdamWConfig { betas: [0.9, 0.99], weight_decay: 0.1, max_grad_norm: 1.0 };
        let mut weights = random_tensors(0);
        let mut optimiser = first(config);
        for step in 1..=6 {
            if step == 4 {
                let state = optimiser.state().unwrap();
                optimiser = second(config);
                optimiser.restore(state).unwrap();
            }
            let group = ParamGroup { weights: &mut weights, lr: 0.1 };
            optimiser.step([group], random_tensors(step)).unwrap();
        }
        weights.values().flat_map(|weight| to_flat_vec(weight).unwrap()).collect()
    }

    #[test]
    fn host_and_device_take_the_same_steps_and_resume_from_each_others_state() {
        let expected = train(AdamW::on_host, AdamW::on_host);
        for ops in device_ops(crate::model::Precision::F32) {
            let on_device = |config| AdamW::on_device(config, ops.clone());
            assert_close(&train(AdamW::on_host, on_device), &expected, 1e-5);
            assert_close(&train(on_device, AdamW::on_host), &expected, 1e-5);
        }
    }
}
