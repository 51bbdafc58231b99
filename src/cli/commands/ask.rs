//! `tunegraph ask` answers questions with a cached model or QA system.

use std::io::{IsTerminal, Write};
use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use console::style;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cli::args::{PipelineArgs, RuntimeArgs};
use crate::cli::command_error::CommandError;
use crate::cli::progress::WarningPrinter;
use crate::cli::stored_output::StoredOutput;
use crate::cli::terminal::printable;
use crate::engine::{Engine, Job, ResolvedStage};
use crate::inference::generation_config::GenerationConfig;
use crate::inference::language_model::LanguageModel;
use crate::inference::load::{MODEL, REMOTE_MODEL};
use crate::model::files::ModelFiles;
use crate::model::text::prompt::Prompt;
use crate::ops::{QA_SYSTEM, QaAnswer, QaSystem};
use crate::random::Seed;
use crate::report::format;
use crate::table::cell;
use crate::text::{shorten, with_article};

/// The text of a search result is cut to this many characters.
const MAX_SOURCE_CHARS: usize = 100;
/// The width of the column of labels beside a QA system's answer.
const LABEL_WIDTH: usize = 14;

/// Answer questions with a stage's model, or with a QA system
///
/// A model answers with greedy decoding. A QA system also shows its first answer, its confidence,
/// and the sources that it found if it searched. The stage's result must be up to date, so pass the
/// same --set or --locked as for the run.
#[derive(clap::Args)]
pub struct AskArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
    /// The stage to ask: one that outputs a model, or a qa.system stage
    stage: String,
    /// The question to answer [default: read one question from each line of standard input]
    question: Option<String>,
    /// Print each answer as one line of JSON
    #[arg(long)]
    json: bool,
    /// Use the question as the raw prompt, without the chat template. Applies only to a model
    #[arg(long)]
    plain: bool,
    /// The maximum length of an answer, in tokens. Applies only to a model
    #[arg(long, value_name = "N", default_value = "256")]
    max_new_tokens: NonZeroUsize,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

pub fn cmd_ask(args: &AskArgs) -> Result<(), CommandError> {
    let workflow = args.pipeline.load_workflow_offline_if(args.runtime.offline)?;
    let store = args.pipeline.store()?;
    let options = args.runtime.run_options(&args.pipeline);
    let engine = Engine::new(&workflow, &store, &WarningPrinter, options);
    let output = StoredOutput::find_one(&workflow, &engine, &args.stage)?;
    let stage = &workflow.stages[output.stage_index];
    let artifact = output.artifact();

    if artifact.kind == QA_SYSTEM.0 {
        let system = qa_system_of(stage)?;
        engine.with_job(output.stage_index, |job| {
            let answerer = system.open(job)?;
            answer_questions(args, |question| {
                let answer = answerer.answer(question)?;
                Ok(if args.json { json!(answer).to_string() } else { explain_answer(&answer) })
            })
        })?;
    } else if artifact.kind == MODEL.0 || artifact.kind == REMOTE_MODEL.0 {
        let files = ModelFiles(engine.files(output.stage_index, artifact)?);
        engine.with_job(output.stage_index, |job| {
            let model = LanguageModel::load(job, &files, stage.operator.endpoint())?;
            answer_questions(args, |question| generate_answer(args, job, &model, question))
        })?;
    } else {
        return Err(CommandError::Usage(format!(
            "`{}` is {}; ask a model or a qa.system stage",
            args.stage,
            with_article(&artifact.kind)
        )));
    }
    Ok(())
}

/// Returns the parameters of a `qa.system` stage, unless it is pinned.
pub fn qa_system_of(stage: &ResolvedStage) -> Result<QaSystem, CommandError> {
    if stage.declaration.pin.is_some() {
        return Err(CommandError::Usage(format!(
            "`{}` is pinned, but a QA system answers with its inputs; pin those stages instead",
            stage.name
        )));
    }
    Ok(QaSystem::deserialize(&stage.parameters)?)
}

/// Prints the answer to the question in `args`, or else to each line of standard input.
fn answer_questions(args: &AskArgs, answer: impl Fn(&str) -> Result<String>) -> Result<()> {
    let mut out = anstream::stdout();
    if let Some(question) = &args.question {
        writeln!(out, "{}", answer(question)?)?;
        return Ok(());
    }
    let is_interactive = std::io::stdin().is_terminal();
    let prompt_user =
        |text: &str| if is_interactive { write!(anstream::stderr(), "{text}") } else { Ok(()) };
    prompt_user("Ask a question, or press Ctrl-D to exit.\n> ")?;
    for line in std::io::stdin().lines() {
        let line = line?;
        let question = line.trim_start_matches('\u{feff}').trim();
        if !question.is_empty() {
            match answer(question) {
                Ok(text) => writeln!(out, "{text}{}", if args.json { "" } else { "\n" })?,
                // The loop goes on, so that the user need not wait for the models to load again.
                Err(error) if is_interactive => {
                    prompt_user(&format!("error: {}\n", printable(&format!("{error:#}"))))?
                }
                Err(error) => return Err(error),
            }
        }
        prompt_user("> ")?;
    }
    prompt_user("\n")?;
    Ok(())
}

/// Returns a model's greedy answer, formatted for printing.
fn generate_answer(
    args: &AskArgs,
    job: &Job,
    model: &LanguageModel,
    question: &str,
) -> Result<String> {
    let prompt = if args.plain {
        Prompt::Plain(question.to_owned())
    } else {
        model.user_prompt(question.to_owned())
    };
    let greedy =
        GenerationConfig::with_temperature(0.0, args.max_new_tokens.get(), &[], Seed::new(0));
    let response = model.generate(job, &[prompt], &greedy)?.pop();
    let answer = response.context("there is no answer")?.text.unwrap_or_else(|reason| {
        let _ = writeln!(anstream::stderr(), "there is no answer: {}", printable(&reason));
        String::new()
    });
    if args.json {
        Ok(json!({"question": question, "answer": answer.trim()}).to_string())
    } else {
        Ok(printable(answer.trim()))
    }
}

/// Returns labelled lines that show how a QA system came to its answer.
fn explain_answer(answer: &QaAnswer) -> String {
    let threshold = match answer.threshold {
        Some(threshold) => format!("the threshold is {}", format::number(threshold)),
        None => "the system always searches".to_owned(),
    };
    let confidence = answer.confidence.map_or("none".to_owned(), format::number);

    let mut lines = vec![labelled_line("first answer", &answer.first_answer)];
    if let Some(comment) = &answer.comment {
        lines.push(labelled_line("comment", comment));
    }
    lines.push(labelled_line("confidence", &format!("{confidence} ({threshold})")));
    lines.push(labelled_line("searched", if answer.searched { "yes" } else { "no" }));
    for (source, number) in answer.sources.iter().zip(1..) {
        let label = if number == 1 { "sources" } else { "" };
        lines.push(labelled_line(label, &format!("{number}. {}", describe_source(source))));
    }
    lines.push(labelled_line("answer", &answer.answer));
    lines.join("\n")
}

/// Returns a search result as `TITLE: URL: TEXT`, without the parts that it lacks.
fn describe_source(source: &Value) -> String {
    let text = shorten(&cell::display(&source["text"]).replace('\n', " "), MAX_SOURCE_CHARS);
    let mut parts =
        vec![cell::display(&source["title"]), cell::display(&source["url"]), text.into()];
    parts.retain(|part| !part.is_empty());
    parts.join(": ")
}

/// Puts `label` in the left column, and indents the later lines of `text` to the right one.
fn labelled_line(label: &str, text: &str) -> String {
    let text = printable(text).replace('\n', &format!("\n{:LABEL_WIDTH$}", ""));
    format!("{:LABEL_WIDTH$}{text}", style(label).force_styling(true).dim())
}
