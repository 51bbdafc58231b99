//! Knowledge distillation: the student learns the teacher's whole distribution at each target token.
//!
//! ```text
//! p    = softmax(student's logits / T)
//! q    = softmax(teacher's logits / T)
//! loss = T² * mean(sum(q * log(q / p)))     over all target tokens of the step's sequences
//! ∂loss / ∂(student's logits) = T * (p - q) / num_targets
//! ```
//!
//! Only the teacher's final hidden states are kept. Its logits are computed from them for the same
//! few rows at a time as the student's.

use std::cell::RefCell;

use anyhow::{Result, ensure};
use candle_core::Tensor;

use super::StepMetrics;
use super::epochs::{Objective, StepOutput};
use super::trainable_model::{TrainableModel, count_targets, sum_log_probs};
use crate::model::Model;
use crate::model::generate::{BatchSettings, GenerationRequest, SamplingParams};
use crate::model::network::{LoraDropout, LossGrad};
use crate::model::pack::{TargetToken, TokenSequence};
use crate::model::score::{SequenceScores, WantedScores, logits_from_states, score};
use crate::random::Seed;

/// The objective of distillation. The two models must have the same tokenizer.
pub struct Distillation {
    pub teacher: Model,
    pub temperature: f64,
    /// If this is given, the targets are the student's own samples of up to this many tokens.
    pub sample_length: Option<usize>,
}

impl Distillation {
    fn teacher_scores(&self, sequences: &[&TokenSequence]) -> Result<Vec<SequenceScores>> {
        let longest = sequences.iter().map(|sequence| sequence.tokens.len()).max().unwrap_or(0);
        let max_length = self.teacher.config.max_position_embeddings;
        ensure!(
            longest <= max_length,
            "a row has {longest} tokens, and the teacher reads at most {max_length}; lower `max_length`"
        );
        score(&*self.teacher.network, sequences, 1.0, WantedScores::HiddenStates)
    }

    /// Returns the teacher's probabilities `q` in the shape of the student's `p`, and each row's KL
    /// divergence.
    ///
    /// Models pad their vocabularies to different sizes, so the teacher's is cut or padded to the student's.
    fn compare(
        &self,
        teacher: &[SequenceScores],
        groups: &[&[TargetToken]],
        p: &Tensor,
    ) -> Result<(Tensor, Vec<f32>)> {
        let logits =
            logits_from_states(&*self.teacher.network, groups, |sequence| &teacher[sequence])?;
        let width = logits.dim(1)?.min(p.dim(1)?);
        let log_q =
            candle_nn::ops::log_softmax(&(logits.narrow(1, 0, width)? / self.temperature)?, 1)?;
        let q = log_q.exp()?;
        let log_p = (p.narrow(1, 0, width)? + 1e-30)?.log()?;
        let divergences = (&q * (log_q - log_p)?)?.sum(1)?.to_vec1()?;
        Ok((q.pad_with_zeros(1, 0, p.dim(1)? - width)?, divergences))
    }

    fn mean_loss(&self, divergences: &[f32]) -> f64 {
        self.temperature.powi(2) * divergences.iter().copied().map(f64::from).sum::<f64>()
            / divergences.len() as f64
    }
}

impl Objective for Distillation {
    /// Replaces each sequence's placeholder completion with a sample. The placeholder's first token
    /// marks where the prompt ends.
    fn resample(
        &self,
        learner: &TrainableModel,
        sequences: &[&TokenSequence],
        seed: Seed,
    ) -> Result<Option<Vec<TokenSequence>>> {
        let Some(max_new_tokens) = self.sample_length else { return Ok(None) };
        let model = &learner.model;
        let sampling = SamplingParams { temperature: 1.0, top_k: 0, top_p: 1.0 };
        let requests = sequences.iter().enumerate().map(|(sample_index, sequence)| {
            let prompt = &sequence.tokens[..sequence.targets[0]];
            let eos_tokens = model.tokenizer.eos_tokens_after(prompt);
            GenerationRequest { prompt, eos_tokens, choices: None, sampling, sample_index }
        });
        let requests = Vec::from_iter(requests);
        let settings = BatchSettings { seed, max_new_tokens, stop: &[], record_stats: false };
        let completions = model.generate(&requests, &settings, &mut |_| ())?;
        let sampled = requests.iter().zip(completions).map(|(request, completion)| {
            let mut sequence = TokenSequence::default();
            sequence.push(request.prompt, false);
            sequence.push(&completion.tokens, true);
            sequence
        });
        Ok(Some(sampled.collect()))
    }

    fn loss(&self, learner: &mut TrainableModel, sequences: &[&TokenSequence]) -> Result<f64> {
        let network = &*learner.model.network;
        let mut divergences = vec![];
        // A few sequences at a time bound the memory of their hidden states.
        for sequences in sequences.chunks(network.limits().max_sequences) {
            let teacher = self.teacher_scores(sequences)?;
            let student = score(network, sequences, 1.0, WantedScores::HiddenStates)?;
            let targets = sequences.iter().enumerate().flat_map(|(sequence, own)| {
                (0..own.targets.len()).map(move |index| TargetToken {
                    row: 0,
                    token: 0,
                    sequence,
                    index,
                })
            });
            for chunk in Vec::from_iter(targets).chunks(network.limits().max_logit_rows) {
                let groups = Vec::from_iter(chunk.chunks(1));
                let logits = logits_from_states(network, &groups, |sequence| &student[sequence])?;
                let p = candle_nn::ops::softmax_last_dim(&(logits / self.temperature)?)?;
                divergences.extend(self.compare(&teacher, &groups, &p)?.1);
            }
        }
        Ok(self.mean_loss(&divergences))
    }

    fn loss_and_grads(
        &self,
        learner: &mut TrainableModel,
        sequences: &[&TokenSequence],
        dropout: Option<LoraDropout>,
    ) -> Result<StepOutput> {
        let teacher = self.teacher_scores(sequences)?;
        let num_targets = count_targets(sequences) as f64;
        let by_sequence = sequences.iter().map(|sequence| vec![0.0; sequence.targets.len()]);
        let divergences = RefCell::new(Vec::from_iter(by_sequence));
        let logits_grad = |groups: &[&[TargetToken]], p: &Tensor| {
            let (q, by_group) = self.compare(&teacher, groups, p)?;
            for (targets, divergence) in groups.iter().zip(by_group) {
                for target in *targets {
                    divergences.borrow_mut()[target.sequence][target.index] = divergence;
                }
            }
            Ok(((p - q)? * (self.temperature / num_targets))?)
        };
        let loss_grad = LossGrad {
            temperature: self.temperature as f32,
            log_prob_grad: &|_, _| 0.0,
            logits_grad: Some(&logits_grad),
        };
        let grads = learner.forward_backward(sequences, dropout, loss_grad)?.grads;
        let teacher_loss =
            -teacher.iter().map(|scores| sum_log_probs(&scores.log_probs)).sum::<f64>()
                / num_targets;
        Ok(StepOutput {
            loss: self.mean_loss(&divergences.take().concat()),
            grads,
            metrics: StepMetrics::from([("teacher_cross_entropy", teacher_loss)]),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::tests::{
        TinyModel, assert_close, completion_sequence, exact_precision, random_tokens, test_device,
    };
    use crate::train::rl::tests::tiny_learner;

    #[test]
    fn training_and_validation_compute_the_same_loss_when_rows_share_targets() {
        let teacher =
            TinyModel::new("qwen3").stored().load(test_device(), exact_precision()).unwrap();
        let objective = Distillation { teacher, temperature: 2.0, sample_length: None };
        let mut learner = tiny_learner(&TinyModel::new("llama"));
        let sequences =
            [200, 5, 5].map(|length| completion_sequence(&[7], &random_tokens(1, length)));
        let trained =
            objective.loss_and_grads(&mut learner, &sequences.each_ref(), None).unwrap().loss;
        let validated = objective.loss(&mut learner, &sequences.each_ref()).unwrap();
        assert!(trained > 0.1);
        assert_close(&[trained as f32], &[validated as f32], 1e-5);
    }
}
