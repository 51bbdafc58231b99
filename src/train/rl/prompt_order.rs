//! Chooses the prompts of each rollout.
//!
//! A group whose episodes all score the same has no advantage to learn from. Revisiting the prompts whose
//! scores differed spends more of the samples on those that the policy solves only sometimes.

use anyhow::Result;
use candle_core::{Device, Tensor};
use rand::seq::SliceRandom;

use super::{Episode, RlSettings};
use crate::model::safetensors::Tensors;
use crate::random::Seed;

/// The name in a checkpoint of `num_drawn`, followed by `revisited`.
const POSITION: &str = "position";

/// Draws prompts epoch after epoch, and repeats some from one rollout in the next.
pub struct PromptOrder {
    shuffled: Box<dyn Iterator<Item = usize>>,
    /// How many prompts have been taken from `shuffled`.
    num_drawn: usize,
    /// The prompts that the next rollout repeats.
    revisited: Vec<usize>,
}

impl PromptOrder {
    /// Starts after `steps_done` rollouts. `saved` is what `state` returned then.
    pub fn new(
        num_prompts: usize,
        settings: &RlSettings,
        steps_done: usize,
        saved: &Tensors,
    ) -> Result<Self> {
        let (num_drawn, revisited) = match saved.get(POSITION) {
            Some(position) => {
                let mut numbers =
                    position.to_vec1::<i64>()?.into_iter().map(|number| number as usize);
                (numbers.next().unwrap_or(0), numbers.collect())
            }
            // A checkpoint with no position is from a run that revisited nothing.
            None => (steps_done * settings.prompts_per_step, vec![]),
        };
        let shuffled = Box::new(shuffled_forever(num_prompts, settings.seed).skip(num_drawn));
        Ok(Self { shuffled, num_drawn, revisited })
    }

    /// Returns the indices of the next rollout's prompts, with the new ones first.
    pub fn next_batch(&mut self, settings: &RlSettings) -> Vec<usize> {
        let num_new = settings.prompts_per_step - self.revisited.len();
        self.num_drawn += num_new;
        self.shuffled.by_ref().take(num_new).chain(self.revisited.drain(..)).collect()
    }

    /// Keeps the first prompts of a rollout whose scores differ, for the next one.
    pub fn revisit(&mut self, episodes: &[Episode], settings: &RlSettings) {
        let mixed = episodes.chunks(settings.group_size).filter(|group| {
            let mut scores = group.iter().filter_map(|episode| episode.score);
            scores.next().is_some_and(|first| scores.any(|score| score != first))
        });
        self.revisited =
            mixed.map(|group| group[0].prompt_index).take(settings.max_revisits).collect();
    }

    pub fn state(&self) -> Result<Tensors> {
        let numbers = [self.num_drawn].into_iter().chain(self.revisited.iter().copied());
        let position = numbers.map(|number| number as i64);
        Ok(Tensors::from([(POSITION.to_owned(), Tensor::from_iter(position, &Device::Cpu)?)]))
    }
}

/// Yields the indices below `len` without end, in a new order for each epoch.
fn shuffled_forever(len: usize, seed: Seed) -> impl Iterator<Item = usize> {
    (0..).flat_map(move |epoch| {
        let mut order: Vec<usize> = (0..len).collect();
        order.shuffle(&mut seed.derive("order").at(epoch).rng());
        order
    })
}
