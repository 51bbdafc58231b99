//! AdamW with gradient clipping, as PyTorch computes them. Weights and moments are f32.
//!
//! candle's own AdamW skips a missing gradient without an error and hides its state.

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use rayon::prelude::*;

use crate::model::checkpoint::Tensors;

const EPSILON: f32 = 1e-8;

#[derive(Clone, Copy)]
pub struct Settings {
    pub betas: [f64; 2],
    pub weight_decay: f64,
    /// 0 turns clipping off.
    pub max_grad_norm: f64,
}

pub struct AdamW {
    settings: Settings,
    steps: i32,
    /// The running mean and mean square of each gradient, in the order of the weights.
    moments: Vec<Vec<[f32; 2]>>,
}

/// Weights that share a learning rate.
pub struct Group<'a> {
    pub weights: &'a mut Tensors,
    pub lr: f64,
}

impl AdamW {
    pub fn new(settings: Settings) -> Self {
        Self { settings, steps: 0, moments: vec![] }
    }

    pub fn state(&self) -> Result<Tensors> {
        let moments = self.moments.iter().enumerate().map(|(index, moments)| {
            Ok((format!("moments.{index:08}"), Tensor::new(moments.as_flattened(), &Device::Cpu)?))
        });
        let steps = Tensor::new(self.steps as u32, &Device::Cpu)?;
        moments.chain([Ok(("steps".to_owned(), steps))]).collect()
    }

    pub fn restore(&mut self, mut state: Tensors) -> Result<()> {
        self.steps =
            state.remove("steps").context("no optimiser was saved")?.to_scalar::<u32>()? as i32;
        let moments =
            state.into_values().map(|moments| Ok(values(&moments)?.as_chunks().0.to_vec()));
        self.moments = moments.collect::<Result<_>>()?;
        Ok(())
    }

    /// Updates `groups`, which are the same at every step. Each one's gradient is clipped by its own
    /// norm, and the first's is returned.
    pub fn step<'a>(
        &mut self,
        groups: impl IntoIterator<Item = Group<'a>>,
        mut gradients: Tensors,
    ) -> Result<f64> {
        let named = groups.into_iter().enumerate().flat_map(|(group, Group { weights, lr })| {
            weights.iter_mut().map(move |(name, weight)| (name, (weight, lr, group)))
        });
        let (names, weights): (Vec<_>, Vec<_>) = named.unzip();
        if self.steps == 0 {
            self.moments =
                weights.iter().map(|(weight, ..)| vec![[0.0; 2]; weight.elem_count()]).collect();
        }
        let take = |name: &String| {
            values(&gradients.remove(name).with_context(|| format!("`{name}` got no gradient"))?)
        };
        let gradients = names.into_iter().map(take).collect::<Result<Vec<_>>>()?;
        let square = |gradient: &Vec<f32>| gradient.iter().map(|&g| f64::from(g).powi(2)).sum();
        // Collected first, so that the order of the sum does not depend on the threads.
        let squares: Vec<f64> = gradients.par_iter().map(square).collect();
        let mut norms = vec![0.0; weights.last().map_or(1, |(.., group)| group + 1)];
        weights.iter().zip(squares).for_each(|((.., group), square)| norms[*group] += square);
        norms.iter_mut().for_each(|norm| *norm = norm.sqrt());
        ensure!(
            norms.iter().all(|norm| norm.is_finite()),
            "the gradient is not a number; lower `lr`"
        );

        let Settings { betas, weight_decay, max_grad_norm } = self.settings;
        self.steps += 1;
        let most = if max_grad_norm > 0.0 { max_grad_norm } else { f64::INFINITY };
        let [mean_bias, square_bias] = betas.map(|beta| 1.0 - beta.powi(self.steps));
        let root_bias = square_bias.sqrt() as f32;
        let [mean_rate, square_rate] = betas.map(|beta| (1.0 - beta) as f32);

        (weights, gradients, &mut self.moments).into_par_iter().try_for_each(
            |((weight, lr, group), gradient, moments)| {
                let clip = (most / (norms[group] + 1e-6)).min(1.0) as f32;
                let rate = (lr / mean_bias) as f32;
                // Gains and biases do not decay, as in transformers' trainer.
                let kept = if weight.rank() > 1 { (1.0 - lr * weight_decay) as f32 } else { 1.0 };
                let mut updated = values(weight)?;
                for ((value, gradient), [mean, square]) in
                    updated.iter_mut().zip(gradient).zip(moments)
                {
                    let gradient = gradient * clip;
                    *mean += mean_rate * (gradient - *mean);
                    *square += square_rate * (gradient * gradient - *square);
                    *value = *value * kept - rate * *mean / (square.sqrt() / root_bias + EPSILON);
                }
                *weight = Tensor::from_vec(updated, weight.shape(), weight.device())?;
                anyhow::Ok(())
            },
        )?;
        Ok(norms[0])
    }
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.flatten_all()?.to_vec1()?)
}
