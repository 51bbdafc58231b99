use std::io::{IsTerminal, Write};

use anyhow::Result;
use console::style;
use serde::Deserialize;
use serde_json::json;

use super::display::printable;
use super::failure::Failure;
use super::progress::Warnings;
use super::project::{Project, Reach};
use super::stored::{Stored, stored};
use crate::engine::{Engine, Job};
use crate::model::files::ModelFiles;
use crate::model::text::tokenizer::Prompt;
use crate::ops::{Answer, GenerationConfig, LanguageModel, MODEL, REMOTE_MODEL, SYSTEM, System};
use crate::random::Seed;
use crate::report::format::number;
use crate::table::cell;
use crate::text::{shorten, with_article};

const MOST_OF_A_SOURCE: usize = 100;

/// Answer with a gated QA system, or with a model
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    project: Project,
    /// A qa.system stage, or one that gives a model
    stage: String,
    /// [default: each line of standard input]
    question: Option<String>,
    /// Print one line of JSON for each question
    #[arg(long)]
    json: bool,
    /// For a model: give it the question as it is, and not through its chat template
    #[arg(long)]
    plain: bool,
    /// For a model: the longest answer
    #[arg(long, value_name = "N", default_value = "256")]
    max_new_tokens: std::num::NonZeroUsize,
    #[command(flatten)]
    reach: Reach,
}

pub fn ask(arguments: Arguments) -> Result<(), Failure> {
    let Arguments { project, stage, reach, .. } = &arguments;
    let (workflow, store) = (project.workflow_within(reach.offline)?, project.store()?);
    let engine = Engine::new(&workflow, &store, &Warnings, reach.options(project));
    let Stored { step: index, output, record, .. } = stored(&workflow, &engine, stage)?;
    let (step, artifact) = (&workflow.stages[index], &record.outputs[&output]);
    if artifact.kind == SYSTEM.0 {
        if step.stage.pin.is_some() {
            let message =
                format!("`{stage}` is pinned, and answers with its inputs; pin those in its place");
            return Err(Failure::Usage(message));
        }
        let system = System::deserialize(&step.parameters)?;
        return Ok(engine.visit(index, |job| {
            let answerer = system.open(job)?;
            arguments.converse(|question| {
                let answer = answerer.answer(question)?;
                Ok(if arguments.json { json!(answer).to_string() } else { account(&answer) })
            })
        })?);
    }
    if artifact.kind != MODEL.0 && artifact.kind != REMOTE_MODEL.0 {
        let kind = with_article(&artifact.kind);
        return Err(Failure::Usage(format!(
            "`{stage}` is {kind}; ask a model or a qa.system stage"
        )));
    }
    let files = ModelFiles(engine.files(index, artifact)?);
    Ok(engine.visit(index, |job| {
        let speaker = LanguageModel::load(job, &files, step.operator.endpoint())?;
        arguments.converse(|question| arguments.reply(job, &speaker, question))
    })?)
}

impl Arguments {
    fn converse(&self, answer: impl Fn(&str) -> Result<String>) -> Result<()> {
        let mut out = anstream::stdout();
        if let Some(question) = &self.question {
            return Ok(writeln!(out, "{}", answer(question)?)?);
        }
        let is_typed = std::io::stdin().is_terminal();
        let invite =
            |text: &str| if is_typed { write!(anstream::stderr(), "{text}") } else { Ok(()) };
        invite("Ask a question. Ctrl-D ends.\n> ")?;
        for line in std::io::stdin().lines() {
            let line = line?;
            let question = line.trim_start_matches('\u{feff}').trim();
            match (!question.is_empty()).then(|| answer(question)) {
                Some(Ok(text)) => writeln!(out, "{text}{}", if self.json { "" } else { "\n" })?,
                // One question that fails should not cost a person the loaded models.
                Some(Err(error)) if is_typed => {
                    invite(&format!("error: {}\n", printable(&format!("{error:#}"))))?
                }
                Some(Err(error)) => return Err(error),
                None => {}
            }
            invite("> ")?;
        }
        Ok(invite("\n")?)
    }

    fn reply(&self, job: &Job, speaker: &LanguageModel, question: &str) -> Result<String> {
        let prompt = match self.plain {
            true => Prompt::Plain(question.to_owned()),
            false => speaker.user_prompt(question.to_owned()),
        };
        let greedy =
            GenerationConfig::with_temperature(0.0, self.max_new_tokens.get(), &[], Seed::new(0));
        let said = speaker.generate(job, &[prompt], &greedy)?.pop();
        let answer = said.and_then(|said| said.text.ok()).unwrap_or_default();
        Ok(match self.json {
            true => json!({"question": question, "answer": answer.trim()}).to_string(),
            false => printable(answer.trim()),
        })
    }
}

/// How the system came to its answer.
fn account(answer: &Answer) -> String {
    let threshold = answer.threshold.map_or("the system always searches".to_owned(), |threshold| {
        format!("the threshold is {}", number(threshold))
    });
    let confidence = answer.confidence.map_or("none".to_owned(), number);
    let mut lines = vec![("first answer", answer.first_answer.clone())];
    lines.extend(answer.comment.clone().map(|comment| ("comment", comment)));
    lines.push(("confidence", format!("{confidence} ({threshold})")));
    lines.push(("searched", if answer.searched { "yes" } else { "no" }.to_owned()));
    for (source, index) in answer.sources.iter().zip(1..) {
        let text = shorten(&cell::display(&source["text"]).replace('\n', " "), MOST_OF_A_SOURCE);
        let parts = [cell::display(&source["title"]), cell::display(&source["url"]), text.into()];
        let parts = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty()));
        lines.push((
            if index == 1 { "sources" } else { "" },
            format!("{index}. {}", parts.join(": ")),
        ));
    }
    lines.push(("answer", answer.answer.clone()));
    let line = |(name, text): (&str, String)| {
        let text = printable(&text).replace('\n', &format!("\n{:14}", ""));
        format!("{:14}{text}", style(name).force_styling(true).dim())
    };
    Vec::from_iter(lines.into_iter().map(line)).join("\n")
}
