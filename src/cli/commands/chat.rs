//! `tunegraph chat` holds a conversation with a cached model.

use std::io::{IsTerminal, Write};
use std::num::NonZeroUsize;

use anyhow::Result;
use console::style;
use serde_json::{Value, json};

use crate::cli::args::{PipelineArgs, RuntimeArgs};
use crate::cli::command_error::CommandError;
use crate::cli::progress::WarningPrinter;
use crate::cli::stored_output::StoredOutput;
use crate::cli::terminal::printable;
use crate::engine::Engine;
use crate::inference::load::{MODEL, model_on_device};
use crate::inference::reply_stream::{ReplyFormat, ReplyStream};
use crate::model::Model;
use crate::model::files::ModelFiles;
use crate::model::generate::{FinishReason, LiveBatch, LiveRequest, SamplingParams};
use crate::model::text::prompt::Chat;
use crate::random::Seed;
use crate::text::with_article;

/// Talk with a stage's model, which remembers the conversation
///
/// Each line of standard input is a message, and the line /clear starts over. The stage's result must
/// be up to date, so pass the same --set or --locked as for the run.
#[derive(clap::Args)]
pub struct ChatArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
    /// The stage that outputs the model
    stage: String,
    /// The system prompt
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The sampling temperature. With 0, the model takes its likeliest token
    #[arg(long, value_name = "T", default_value = "0", value_parser = parse_temperature)]
    temperature: f64,
    /// The maximum length of a reply, in tokens
    #[arg(long, value_name = "N", default_value = "1024")]
    max_new_tokens: NonZeroUsize,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

fn parse_temperature(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..=100.0).contains(value))
        .ok_or("it must be a number from 0 to 100")
}

pub fn cmd_chat(args: &ChatArgs) -> Result<(), CommandError> {
    let workflow = args.pipeline.load_workflow_offline_if(args.runtime.offline)?;
    let store = args.pipeline.store()?;
    let engine =
        Engine::new(&workflow, &store, &WarningPrinter, args.runtime.run_options(&args.pipeline));
    let output = StoredOutput::find_one(&workflow, &engine, &args.stage)?;
    let artifact = output.artifact();
    if artifact.kind != MODEL.0 {
        let kind = with_article(&artifact.kind);
        return Err(CommandError::Usage(format!(
            "`{}` is {kind}; chat with a local model, or use `tunegraph ask`",
            args.stage
        )));
    }
    let files = ModelFiles(engine.files(output.stage_index, artifact)?);
    let pool = rayon::ThreadPoolBuilder::new().build()?;
    Ok(pool.install(|| converse(args, &model_on_device(&files, args.runtime.device)?))?)
}

fn converse(args: &ChatArgs, model: &Model) -> Result<()> {
    let is_interactive = std::io::stdin().is_terminal();
    let prompt_user =
        |text: &str| if is_interactive { write!(anstream::stderr(), "{text}") } else { Ok(()) };
    if !model.tokenizer.has_chat_template() {
        note("the model has no chat template, so each message is a line of plain text")?;
    }
    prompt_user("Type a message, /clear to start over, or Ctrl-D to exit.\n> ")?;
    let mut conversation =
        Conversation { args, model, batch: LiveBatch::new(model), turns: vec![] };
    for (line, number) in std::io::stdin().lines().zip(0..) {
        match line?.trim_start_matches('\u{feff}').trim() {
            "" => {}
            "/clear" => conversation.turns.clear(),
            message => match conversation.reply_to(message, Seed::new(number)) {
                Err(error) if is_interactive => {
                    prompt_user(&printable(&format!("error: {error:#}\n")))?
                }
                result => result?,
            },
        }
        prompt_user("> ")?;
    }
    Ok(prompt_user("\n")?)
}

fn note(text: &str) -> std::io::Result<()> {
    writeln!(std::io::stderr(), "note: {text}")
}

struct Conversation<'a> {
    args: &'a ChatArgs,
    model: &'a Model,
    /// It keeps the earlier turns in its KV cache.
    batch: LiveBatch<'a, ()>,
    /// Each turn is a user's message and the reply to it.
    turns: Vec<[Value; 2]>,
}

impl Conversation<'_> {
    /// Prints the reply as it is generated, and adds the turn.
    fn reply_to(&mut self, text: &str, seed: Seed) -> Result<()> {
        let message = json!({"role": "user", "content": text});
        let request = self.request_for(&message, seed)?;
        let tokenizer = &self.model.tokenizer;
        let starts_in_thinking = tokenizer.ends_in_thinking(&request.prompt)?;
        let format = ReplyFormat::Chat { starts_in_thinking, tools: vec![] };
        let mut stream = ReplyStream::new(&request.prompt, format, vec![]);
        self.batch.add(request, ());

        let mut out = anstream::stdout();
        let (mut reply, mut has_thought, mut finish) = (String::new(), false, None);
        while !self.batch.is_idle() {
            let mut new_token = None;
            self.batch.step(|(), token| new_token = Some(token))?;
            let Some(token) = new_token else { continue };
            let delta = stream.push(tokenizer, &token)?;
            if !delta.reasoning.is_empty() {
                has_thought = true;
                write!(out, "{}", style(printable(&delta.reasoning)).force_styling(true).dim())?;
            }
            let separator = if has_thought && reply.is_empty() && !delta.content.is_empty() {
                "\n\n"
            } else {
                ""
            };
            write!(out, "{separator}{}", printable(&delta.content))?;
            out.flush()?;
            reply += &delta.content;
            finish = delta.finish;
        }
        writeln!(out, "\n")?;
        if finish == Some(FinishReason::Length) {
            note(
                "the reply was cut off at --max-new-tokens, or at the end of the model's context",
            )?;
        }
        self.turns.push([message, json!({"role": "assistant", "content": reply})]);
        Ok(())
    }

    /// Forgets the oldest turns, if they would leave too little of the context for a reply.
    fn request_for(&mut self, message: &Value, seed: Seed) -> Result<LiveRequest> {
        let Model { tokenizer, config, .. } = self.model;
        let max_new_tokens = self.args.max_new_tokens.get();
        let max_prompt =
            config.max_position_embeddings - max_new_tokens.min(config.max_position_embeddings / 4);
        let mut first_turn = 0;
        let (prompt, tokens) = loop {
            let system =
                self.args.system.iter().map(|text| json!({"role": "system", "content": text}));
            let messages = system.chain(self.turns[first_turn..].concat()).chain([message.clone()]);
            let prompt = tokenizer.chat_prompt(Chat::new(messages.collect()));
            let tokens = tokenizer.encode_prompt(&prompt)?;
            if tokens.len() <= max_prompt || first_turn == self.turns.len() {
                break (prompt, tokens);
            }
            first_turn += 1;
        };
        self.model.check_prompt(&tokens)?;
        if self.turns.drain(..first_turn).count() > 0 {
            note("the conversation is longer than the model's context, so its start is forgotten")?;
        }
        Ok(LiveRequest {
            prompt: tokens,
            eos_tokens: tokenizer.eos_tokens(&prompt).to_vec(),
            sampling: SamplingParams { temperature: self.args.temperature, top_k: 0, top_p: 1.0 },
            seed,
            max_new_tokens,
            num_top_tokens: 0,
        })
    }
}
