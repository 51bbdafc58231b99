//! `data.tokenize` shows the sequences that `train.sft` would train on.

use std::ops::Range;

use crate::inference::training_rows::{DEFAULT_MAX_LENGTH, RowEncoder, SFT_ROWS};
use crate::model::files::ModelFiles;
use crate::model::pack::TokenSequence;
use crate::model::read_config;
use crate::model::text::tokenizer::Tokenizer;
use crate::ops::prelude::*;

/// Shows what `train.sft` would train on, with one row for each sequence.
///
/// The columns are `row` (the number of the input row), `sequence` (from 1 within that row), `text`,
/// `input_ids`, `trained` (the list of texts that the loss covers), `trained_spans` (where each starts
/// and ends in `text`, in characters) and `loss_mask`. `tunegraph show` marks the trained texts. A
/// conversation takes several sequences if its chat template rewrites earlier turns.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DataTokenize {
    /// Rows are truncated to this many tokens, as in `train.sft`.
    #[schemars(range(min = 2))]
    max_length: usize,
}

impl Default for DataTokenize {
    fn default() -> Self {
        Self { max_length: DEFAULT_MAX_LENGTH }
    }
}

impl Operator for DataTokenize {
    fn spec() -> OperatorSpec {
        let inputs = [MODEL.input("model"), TABLE.input("data")];
        OperatorSpec::new("data.tokenize", inputs, [TABLE.output("data")])
    }

    fn is_trivial(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let files = ModelFiles(job.files("model")?);
        let max_length = self.max_length.min(read_config(&files)?.max_position_embeddings);
        let tokenizer = Tokenizer::load(&files)?;
        let data = job.table("data")?;

        let mut encoder = RowEncoder::new(&tokenizer, SFT_ROWS, max_length);
        let mut writer = job.table_writer("data")?;
        let (mut num_tokens, mut num_trained, mut longest) = (0, 0, 0);
        for (sequences, number) in data.map(|row| encoder.encode(&row))?.zip(1..) {
            for (sequence, part) in sequences?.unwrap_or_default().iter().zip(1..) {
                let mut row = to_row(json!({"row": number, "sequence": part}))?;
                row.extend(describe_sequence(&tokenizer, sequence)?);
                writer.write(&row)?;
                num_tokens += sequence.tokens.len();
                num_trained += sequence.targets.len();
                longest = longest.max(sequence.tokens.len());
            }
        }
        encoder.report(job, &data)?;

        job.record_metric("rows", writer.finish()? as f64);
        job.record_metric("tokens", num_tokens as f64);
        job.record_metric("trained_tokens", num_trained as f64);
        job.record_metric("max_tokens", longest as f64);
        job.record_dropped(encoder.num_dropped(), "with nothing to learn");
        Ok(())
    }
}

fn describe_sequence(tokenizer: &Tokenizer, sequence: &TokenSequence) -> Result<Row> {
    let tokens = &sequence.tokens;
    let decode = |part: Range<usize>| tokenizer.decode_after(&tokens[..part.start], &tokens[part]);
    let mut text = String::new();
    let mut trained = vec![];
    let mut trained_spans = vec![];
    let mut loss_mask = vec![0; tokens.len()];
    let mut position = 0;
    for run in sequence.target_runs() {
        text += &decode(position..run.start)?;
        let start = text.chars().count();
        let reply = decode(run.clone())?;
        text += &reply;
        trained_spans.push([start, start + reply.chars().count()]);
        trained.push(reply);
        position = run.end;
        loss_mask[run].fill(1);
    }
    text += &decode(position..tokens.len())?;
    to_row(json!({
        "text": text,
        "input_ids": tokens,
        "trained": trained,
        "trained_spans": trained_spans,
        "loss_mask": loss_mask,
    }))
}
