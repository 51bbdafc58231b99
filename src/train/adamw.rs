//! AdamW with gradient clipping, as PyTorch computes them. Weights and moments are f32.
//!
//! candle's own AdamW skips a missing gradient without an error and hides its state.

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use rayon::prelude::*;

use crate::model::safetensors::Tensors;

const EPSILON: f32 = 1e-8;

#[derive(Clone, Copy)]
pub struct AdamWConfig {
    pub betas: [f64; 2],
    pub weight_decay: f64,
    /// 0 turns clipping off.
    pub max_grad_norm: f64,
}

pub struct AdamW {
    settings: AdamWConfig,
    steps: i32,
    /// The running mean and mean square of each gradient, in the order of the weights.
    moments: Moments,
}

enum Moments {
    /// For one fused pass in main memory.
    Host(Vec<Vec<[f32; 2]>>),
    /// Wherever the weights are, which then never move.
    Beside(Vec<[Tensor; 2]>),
}

/// What one weight's step multiplies by.
#[derive(Clone, Copy)]
struct Factors {
    clip: f32,
    rate: f32,
    kept: f32,
    mean_rate: f32,
    square_rate: f32,
    root_bias: f32,
}

/// Weights that share a learning rate.
pub struct ParamGroup<'a> {
    pub weights: &'a mut Tensors,
    pub lr: f64,
}

impl AdamW {
    pub fn new(settings: AdamWConfig) -> Self {
        Self { settings, steps: 0, moments: Moments::Host(vec![]) }
    }

    /// For weights that are too many to fetch from their device at each step.
    pub fn beside_the_weights(settings: AdamWConfig) -> Self {
        Self { settings, steps: 0, moments: Moments::Beside(vec![]) }
    }

    /// The same in both forms, so that a stage can go on on another device.
    pub fn state(&self) -> Result<Tensors> {
        let moments: Result<Vec<_>, _> = match &self.moments {
            Moments::Host(all) => {
                all.iter().map(|own| Tensor::new(own.as_flattened(), &Device::Cpu)).collect()
            }
            Moments::Beside(all) => all
                .iter()
                .map(|own| Tensor::stack(own, 1)?.flatten_all()?.to_device(&Device::Cpu))
                .collect(),
        };
        let named = moments?
            .into_iter()
            .enumerate()
            .map(|(index, own)| (format!("moments.{index:08}"), own));
        Ok(named
            .chain([("steps".to_owned(), Tensor::new(self.steps as u32, &Device::Cpu)?)])
            .collect())
    }

    pub fn restore(&mut self, mut state: Tensors) -> Result<()> {
        self.steps =
            state.remove("steps").context("no optimiser was saved")?.to_scalar::<u32>()? as i32;
        for own in state.into_values() {
            match &mut self.moments {
                Moments::Host(all) => all.push(values(&own)?.as_chunks().0.to_vec()),
                Moments::Beside(all) => {
                    let apart = own.reshape(((), 2))?.t()?.contiguous()?;
                    all.push([apart.get(0)?, apart.get(1)?]);
                }
            }
        }
        Ok(())
    }

    /// Updates `groups`, which are the same at every step. Each one's gradient is clipped by its own
    /// norm, and the first's is returned.
    pub fn step<'a>(
        &mut self,
        groups: impl IntoIterator<Item = ParamGroup<'a>>,
        mut gradients: Tensors,
    ) -> Result<f64> {
        let named =
            groups.into_iter().enumerate().flat_map(|(group, ParamGroup { weights, lr })| {
                weights.iter_mut().map(move |(name, weight)| (name, (weight, lr, group)))
            });
        let (names, weights): (Vec<_>, Vec<_>) = named.unzip();
        let take = |name: &String| {
            gradients.remove(name).with_context(|| format!("`{name}` got no gradient"))
        };
        let gradients = names.into_iter().map(take).collect::<Result<Vec<_>>>()?.into_iter();
        self.steps += 1;
        let (settings, steps) = (self.settings, self.steps);
        match &mut self.moments {
            Moments::Host(moments) => {
                let gradients =
                    gradients.map(|gradient| values(&gradient)).collect::<Result<Vec<_>>>()?;
                let square =
                    |gradient: &Vec<f32>| gradient.iter().map(|&g| f64::from(g).powi(2)).sum();
                // Collected first, so that the order of the sum does not depend on the threads.
                let (norm, factors) = settings.factors(
                    steps,
                    &weights,
                    gradients.par_iter().map(square).collect(),
                )?;
                moments.extend(
                    gradients[moments.len()..]
                        .iter()
                        .map(|gradient| vec![[0.0; 2]; gradient.len()]),
                );
                (weights, gradients, moments, factors).into_par_iter().try_for_each(
                    |((weight, ..), gradient, moments, factors)| {
                        factors.fused(weight, gradient, moments)
                    },
                )?;
                Ok(norm)
            }
            Moments::Beside(moments) => {
                let flat = gradients.zip(&weights).map(|(gradient, (weight, ..))| {
                    gradient.to_device(weight.device())?.flatten_all()
                });
                let gradients = flat.collect::<Result<Vec<_>, _>>()?;
                let squares = gradients
                    .iter()
                    .map(|gradient| Ok(f64::from(gradient.sqr()?.sum_all()?.to_scalar::<f32>()?)));
                let (norm, factors) =
                    settings.factors(steps, &weights, squares.collect::<Result<_>>()?)?;
                for (index, ((weight, ..), gradient)) in
                    weights.into_iter().zip(gradients).enumerate()
                {
                    if moments.len() == index {
                        moments.push([gradient.zeros_like()?, gradient.zeros_like()?]);
                    }
                    factors[index].composed(weight, gradient, &mut moments[index])?;
                }
                Ok(norm)
            }
        }
    }
}

impl AdamWConfig {
    /// The first group's norm, and each weight's factors. A weight comes with its rate and its group.
    fn factors(
        self,
        steps: i32,
        weights: &[(&mut Tensor, f64, usize)],
        squares: Vec<f64>,
    ) -> Result<(f64, Vec<Factors>)> {
        let mut norms = vec![0.0; weights.last().map_or(1, |(.., group)| group + 1)];
        weights.iter().zip(squares).for_each(|((.., group), square)| norms[*group] += square);
        norms.iter_mut().for_each(|norm| *norm = norm.sqrt());
        ensure!(
            norms.iter().all(|norm| norm.is_finite()),
            "the gradient is not a number; lower `lr`"
        );

        let Self { betas, weight_decay, max_grad_norm } = self;
        let most = if max_grad_norm > 0.0 { max_grad_norm } else { f64::INFINITY };
        let [mean_bias, square_bias] = betas.map(|beta| 1.0 - beta.powi(steps));
        let [mean_rate, square_rate] = betas.map(|beta| (1.0 - beta) as f32);
        let factors = weights.iter().map(|(weight, lr, group)| Factors {
            clip: (most / (norms[*group] + 1e-6)).min(1.0) as f32,
            rate: (lr / mean_bias) as f32,
            // Gains and biases do not decay, as in transformers' trainer.
            kept: if weight.rank() > 1 { (1.0 - lr * weight_decay) as f32 } else { 1.0 },
            mean_rate,
            square_rate,
            root_bias: square_bias.sqrt() as f32,
        });
        Ok((norms[0], factors.collect()))
    }
}

impl Factors {
    fn fused(
        self,
        weight: &mut Tensor,
        gradient: Vec<f32>,
        moments: &mut [[f32; 2]],
    ) -> Result<()> {
        let Self { clip, rate, kept, mean_rate, square_rate, root_bias } = self;
        let mut updated = values(weight)?;
        for ((value, gradient), [mean, square]) in updated.iter_mut().zip(gradient).zip(moments) {
            let gradient = gradient * clip;
            *mean += mean_rate * (gradient - *mean);
            *square += square_rate * (gradient * gradient - *square);
            *value = *value * kept - rate * *mean / (square.sqrt() / root_bias + EPSILON);
        }
        *weight = Tensor::from_vec(updated, weight.shape(), weight.device())?;
        Ok(())
    }

    fn composed(
        self,
        weight: &mut Tensor,
        gradient: Tensor,
        [mean, square]: &mut [Tensor; 2],
    ) -> Result<()> {
        let Self { clip, rate, kept, mean_rate, square_rate, root_bias } = self;
        let times = |tensor: &Tensor, factor: f32| tensor * f64::from(factor);
        let toward = |old: &Tensor, new: &Tensor, rate: f32| {
            times(&old.to_device(new.device())?, 1.0 - rate)? + times(new, rate)?
        };
        let gradient = times(&gradient, clip)?;
        (*mean, *square) =
            (toward(mean, &gradient, mean_rate)?, toward(square, &gradient.sqr()?, square_rate)?);
        let step = (times(mean, rate)?
            / square.sqrt()?.affine(root_bias.recip().into(), EPSILON.into())?)?;
        *weight = (times(weight, kept)? - step.reshape(weight.shape())?)?;
        Ok(())
    }
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.flatten_all()?.to_vec1()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::tests::{assert_close, random};

    #[test]
    fn both_forms_take_the_same_steps_and_go_on_from_each_others_state() {
        let settings = AdamWConfig { betas: [0.9, 0.99], weight_decay: 0.1, max_grad_norm: 1.0 };
        let tensors =
            |seed: usize| {
                Tensors::from_iter([("gain", &[5][..]), ("matrix", &[3, 4])].map(
                    |(name, shape)| (name.to_owned(), random(&format!("{name}{seed}"), shape)),
                ))
            };
        let train = |forms: [fn(AdamWConfig) -> AdamW; 2]| {
            let (mut weights, mut optimiser) = (tensors(0), forms[0](settings));
            for step in 1..=6 {
                if step == 4 {
                    let state = optimiser.state().unwrap();
                    optimiser = forms[1](settings);
                    optimiser.restore(state).unwrap();
                }
                optimiser
                    .step([ParamGroup { weights: &mut weights, lr: 0.1 }], tensors(step))
                    .unwrap();
            }
            Vec::from_iter(weights.values().flat_map(|weight| values(weight).unwrap()))
        };
        for forms in
            [[AdamW::new, AdamW::beside_the_weights], [AdamW::beside_the_weights, AdamW::new]]
        {
            assert_close(&train(forms), &train([AdamW::new; 2]), 1e-5);
        }
    }
}
