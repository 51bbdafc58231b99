//! Gathers what a pipeline knows about how one of its models was made, and how it scored.

use anyhow::Result;

use crate::cli::args::all_stages;
use crate::cli::history::redacted_overrides;
use crate::cli::stored_output::StoredOutput;
use crate::engine::{ArtifactKind, Engine, StageOutcome, Workflow};
use crate::model::files::{self, ModelFiles, ModelLocation};
use crate::model::text::messages::is_assistant;
use crate::model::text::prompt::{Prompt, TrainingExample};
use crate::model::text::rows::{example_from_column, example_from_row, prompt_from_row};
use crate::store::Artifact;
use crate::store::runs::RunStageEntry;
use crate::table::Row;

/// How many of the training rows give a prompt.
const NUM_PROMPTS: usize = 12;

pub struct ModelHistory {
    /// The pipeline's file name, followed by each `--set`.
    pub command: String,
    /// The stages that the model depends on, and last its own.
    pub stages: Vec<RunStageEntry>,
    /// The up-to-date `eval.*` stages that depend on the model.
    pub evaluations: Vec<RunStageEntry>,
    /// The model that the pipeline loaded, and where it came from.
    pub loaded: Option<(ModelFiles, ModelLocation)>,
    /// Some prompts that the model was trained on. There are none if its rows are not at hand.
    pub prompts: Vec<Prompt>,
}

impl ModelHistory {
    pub fn new(workflow: &Workflow, engine: &Engine, output: &StoredOutput) -> Self {
        let targets = all_stages(workflow);
        let order = workflow.graph.topological_order(targets.iter().copied());
        let mut outcomes: Vec<Option<StageOutcome>> = vec![None; workflow.stages.len()];
        for (&index, outcome) in order.iter().zip(engine.plan(&targets)) {
            outcomes[index] = Some(outcome);
        }
        let entry = |index: usize| Some(engine.journal_entry(index, outcomes[index].as_ref()?));
        let artifact =
            |index: usize, name: &str| outcomes[index].as_ref()?.record.as_ref()?.outputs.get(name);
        let op = |index: usize| workflow.stages[index].definition.spec.name;
        let upstream = workflow.graph.topological_order([output.stage_index]);

        let evaluates_model = |index: &usize| {
            op(*index).starts_with("eval.")
                && workflow.graph.topological_order([*index]).contains(&output.stage_index)
        };
        // A judge may be loaded too, so the base is known by the tokenizer that training passes on.
        let tokenizer =
            |artifact: &Artifact| artifact.files.get(files::TOKENIZER).map(|file| file.hash);
        let loaded =
            upstream.iter().filter(|&&index| op(index) == "model.load").find_map(|&index| {
                let model = artifact(index, "model")
                    .filter(|model| tokenizer(model) == tokenizer(output.artifact()))?;
                let (_, weights) =
                    model.files.iter().find(|(name, _)| files::is_base_weights(name))?;
                Some((
                    ModelFiles(engine.files(index, model).ok()?),
                    engine.source_by_hash(weights.hash)?.model_location()?,
                ))
            });
        // `select.best` hands on a model that an earlier stage trained.
        let trainer =
            upstream.iter().find(|&&index| artifact(index, "model") == Some(output.artifact()));
        let mut edges = trainer
            .into_iter()
            .filter_map(|&index| workflow.stages[index].inputs.get("data"))
            .flatten();
        let rows = edges.find(|edge| edge.kind == ArtifactKind::TABLE).and_then(|edge| {
            let table = engine.table(&edge.name, artifact(edge.stage, &edge.output)?).ok()?;
            table.evenly_spaced_rows(NUM_PROMPTS).ok()
        });

        let file_name = workflow.pipeline.path().file_name().unwrap_or_default().to_string_lossy();
        let sets: String =
            redacted_overrides(workflow).iter().map(|set| format!(" --set {set}")).collect();
        Self {
            command: format!("{file_name}{sets}"),
            stages: upstream.iter().filter_map(|&index| entry(index)).collect(),
            evaluations: order
                .into_iter()
                .filter(evaluates_model)
                .filter_map(entry)
                .filter(|entry| !entry.metrics.is_empty())
                .collect(),
            loaded,
            prompts: rows
                .iter()
                .flatten()
                .filter_map(|row| training_prompt(row).ok())
                .filter(|prompt| *prompt != Prompt::Plain(String::new()))
                .collect(),
        }
    }

    /// Returns whether the model was trained on plain text, and not on conversations.
    pub fn has_plain_prompts(&self) -> bool {
        !self.prompts.is_empty()
            && self.prompts.iter().all(|prompt| matches!(prompt, Prompt::Plain(_)))
    }
}

/// Returns a row's prompt. That of a row which is all text is the first half of the text.
fn training_prompt(row: &Row) -> Result<Prompt> {
    match example_from_column(row, "chosen").or_else(|_| example_from_row(row)) {
        Ok(TrainingExample::Chat { mut chat, .. }) => {
            chat.messages.pop_if(|last| is_assistant(last));
            Ok(Prompt::Chat(chat))
        }
        Ok(TrainingExample::Plain { prompt, completion }) if prompt.is_empty() => {
            Ok(Prompt::Plain(
                completion[..completion.floor_char_boundary(completion.len() / 2)].to_owned(),
            ))
        }
        _ => prompt_from_row(row),
    }
}
