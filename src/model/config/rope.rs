//! Computes the frequencies of rotary position embeddings (RoPE), with each kind of scaling.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

/// The rotation of one layer's queries and keys. It turns the first `rotary_dim` elements of each
/// head: elements `i` and `i + rotary_dim / 2` are a pair.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// The angle per position of each pair, in radians.
    inv_freq: Vec<f32>,
    /// The cosines and sines are multiplied by this.
    pub attention_factor: f32,
    long_context: Option<LongContext>,
    /// What the rotation was computed from.
    pub parameters: RopeParameters,
}

/// LongRoPE's other frequencies. Every token of a long input uses them, even the first.
#[derive(Clone, Debug, PartialEq)]
struct LongContext {
    /// An input is long if it has more tokens than this.
    max_short_context: usize,
    inv_freq: Vec<f32>,
}

/// A config's `rope_parameters`, in the names that transformers gives them.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct RopeParameters {
    pub rope_type: String,
    pub partial_rotary_factor: Option<f64>,
    pub max_position_embeddings: usize,
    /// The context length on which the model was first trained.
    pub original_max_position_embeddings: usize,
    pub rope_theta: f32,
    factor: Option<f32>,
    attention_factor: Option<f32>,
    // These are for `llama3`.
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    // These are for `yarn`.
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    truncate: Option<bool>,
    // These are for `longrope`.
    short_factor: Option<Vec<f32>>,
    long_factor: Option<Vec<f32>>,
}

impl Rope {
    pub fn new(parameters: &RopeParameters, rotary_dim: usize) -> Result<Self> {
        ensure!(
            rotary_dim > 0 && rotary_dim.is_multiple_of(2),
            "a head of width {rotary_dim} cannot be rotated"
        );
        let unscaled = parameters.unscaled_frequencies(rotary_dim);
        match parameters.rope_type.as_str() {
            "default" => Ok(parameters.plain(unscaled)),
            "linear" => {
                let factor = required(parameters.factor, "factor")?;
                Ok(parameters.plain(unscaled.iter().map(|frequency| frequency / factor).collect()))
            }
            "proportional" => Ok(parameters.proportional(unscaled)),
            "llama3" => parameters.llama3(&unscaled),
            "yarn" => Ok(parameters.yarn(&unscaled)),
            "longrope" => parameters.longrope(&unscaled),
            other => bail!("rotary scaling of type `{other}` is not supported"),
        }
    }

    /// Returns the number by which the scaling divides each frequency.
    pub fn frequency_divisors(&self) -> Vec<f32> {
        let unscaled = self.parameters.unscaled_frequencies(self.rotary_dim());
        unscaled.iter().zip(&self.inv_freq).map(|(unscaled, scaled)| unscaled / scaled).collect()
    }

    pub fn rotary_dim(&self) -> usize {
        2 * self.inv_freq.len()
    }

    /// Returns the length beyond which an input uses other frequencies, if there is one.
    pub fn max_short_context(&self) -> Option<usize> {
        self.long_context.as_ref().map(|long| long.max_short_context)
    }

    /// Returns the angle per position of each pair, in radians.
    pub fn inv_freq(&self, is_long_context: bool) -> &[f32] {
        match &self.long_context {
            Some(long) if is_long_context => &long.inv_freq,
            _ => &self.inv_freq,
        }
    }

    /// Writes the cosine of each pair's angle at `position`, and then the sines, to `cos_sin`.
    pub fn write_cos_sin(&self, position: usize, is_long_context: bool, cos_sin: &mut [f32]) {
        let inv_freq = self.inv_freq(is_long_context);
        for (pair, frequency) in inv_freq.iter().enumerate() {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            cos_sin[pair] = cos * self.attention_factor;
            cos_sin[inv_freq.len() + pair] = sin * self.attention_factor;
        }
    }
}

impl RopeParameters {
    fn unscaled_frequencies(&self, rotary_dim: usize) -> Vec<f32> {
        let frequency =
            |pair: usize| self.rope_theta.powf((2 * pair) as f32 / rotary_dim as f32).recip();
        (0..rotary_dim / 2).map(frequency).collect()
    }

    fn plain(&self, inv_freq: Vec<f32>) -> Rope {
        Rope { inv_freq, attention_factor: 1.0, long_context: None, parameters: self.clone() }
    }

    /// Returns how many elements of a head are turned, in a family that may turn only its start.
    pub fn partial_rotary_dim(&self, head_dim: usize) -> Result<usize> {
        let share = self.partial_rotary_factor.unwrap_or(1.0);
        ensure!(share <= 1.0, "`partial_rotary_factor` is {share}, which is above 1");
        Ok((head_dim as f64 * share) as usize)
    }

    /// Keeps the frequencies of a whole head for the first pairs, and leaves the others unturned.
    fn proportional(&self, mut frequencies: Vec<f32>) -> Rope {
        let share = self.partial_rotary_factor.unwrap_or(1.0);
        let num_turned = (share * frequencies.len() as f64) as usize;
        for (pair, frequency) in frequencies.iter_mut().enumerate() {
            *frequency =
                if pair < num_turned { *frequency / self.factor.unwrap_or(1.0) } else { 0.0 };
        }
        self.plain(frequencies)
    }

    /// Returns whether any of YaRN's optional settings is given.
    pub fn has_yarn_options(&self) -> bool {
        let options = [
            self.attention_factor,
            self.beta_fast,
            self.beta_slow,
            self.mscale,
            self.mscale_all_dim,
        ];
        options.iter().any(Option::is_some) || self.truncate == Some(false)
    }

    /// Returns how many times longer the context is than the one the model was first trained on.
    pub fn context_factor(&self) -> f32 {
        self.factor.unwrap_or(
            self.max_position_embeddings as f32 / self.original_max_position_embeddings as f32,
        )
    }

    /// Divides a low frequency by `factor`, keeps a high one, and interpolates between the two.
    /// Low and high are measured in full rotations over the original context.
    fn llama3(&self, unscaled: &[f32]) -> Result<Rope> {
        let factor = required(self.factor, "factor")?;
        let low = required(self.low_freq_factor, "low_freq_factor")?;
        let high = required(self.high_freq_factor, "high_freq_factor")?;
        let scale = |&frequency: &f32| {
            let rotations = self.original_max_position_embeddings as f32 * frequency / TAU;
            let unscaled_share = ((rotations - low) / (high - low)).clamp(0.0, 1.0);
            frequency * (unscaled_share + (1.0 - unscaled_share) / factor)
        };
        Ok(self.plain(unscaled.iter().map(scale).collect()))
    }

    /// Interpolates as `llama3` does, but by a pair's index, and also sharpens attention.
    fn yarn(&self, unscaled: &[f32]) -> Rope {
        let factor = self.context_factor();
        let num_pairs = unscaled.len() as f32;
        // Returns the index of the pair that makes so many rotations over the original context.
        let pair_with = |rotations: f32| {
            let wavelength = self.original_max_position_embeddings as f32 / rotations;
            num_pairs * (wavelength / TAU).ln() / self.rope_theta.ln()
        };
        let mut first = pair_with(self.beta_fast.unwrap_or(32.0));
        let mut last = pair_with(self.beta_slow.unwrap_or(1.0));
        if self.truncate != Some(false) {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(2.0 * num_pairs - 1.0));
        let ramp_length = if first == last { 0.001 } else { last - first };
        let scale = |(pair, frequency): (usize, &f32)| {
            let scaled_share = ((pair as f32 - first) / ramp_length).clamp(0.0, 1.0);
            frequency * (1.0 - scaled_share + scaled_share / factor)
        };

        let sharpening = |mscale: f32| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
        let default_factor = match (self.mscale, self.mscale_all_dim) {
            (Some(mscale), Some(all_dim)) if mscale != 0.0 && all_dim != 0.0 => {
                sharpening(mscale) / sharpening(all_dim)
            }
            _ => sharpening(1.0),
        };
        Rope {
            inv_freq: unscaled.iter().enumerate().map(scale).collect(),
            attention_factor: self.attention_factor.unwrap_or(default_factor),
            long_context: None,
            parameters: self.clone(),
        }
    }

    /// Divides each frequency by a factor of its own, from one list for short inputs and another
    /// for long ones.
    fn longrope(&self, unscaled: &[f32]) -> Result<Rope> {
        let divided_by = |factors: &Option<Vec<f32>>, name: &str| {
            let factors = required(factors.as_ref(), name)?;
            ensure!(
                factors.len() == unscaled.len(),
                "`{name}` has {} numbers, and must have {}",
                factors.len(),
                unscaled.len()
            );
            Ok(unscaled.iter().zip(factors).map(|(frequency, factor)| frequency / factor).collect())
        };
        let max_short_context = self.original_max_position_embeddings;
        let growth = self.context_factor().max(1.0).ln() / (max_short_context as f32).ln();
        let long_inv_freq = divided_by(&self.long_factor, "long_factor")?;
        Ok(Rope {
            inv_freq: divided_by(&self.short_factor, "short_factor")?,
            attention_factor: self.attention_factor.unwrap_or((1.0 + growth).sqrt()),
            long_context: Some(LongContext { max_short_context, inv_freq: long_inv_freq }),
            parameters: self.clone(),
        })
    }
}

fn required<T>(value: Option<T>, name: &str) -> Result<T> {
    value.with_context(|| format!("its rotary scaling has no `{name}`"))
}
