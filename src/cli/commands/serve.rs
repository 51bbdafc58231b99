//! `tunegraph serve` answers OpenAI's API with cached models and QA systems.

use std::io::Write;
use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::sync::mpsc;

use anyhow::{Context, Result};
use indexmap::IndexMap;

use super::ask::qa_system_of;
use crate::cli::args::{PipelineArgs, RuntimeArgs};
use crate::cli::command_error::CommandError;
use crate::cli::progress::WarningPrinter;
use crate::cli::stored_output::StoredOutput;
use crate::engine::Engine;
use crate::inference::bases;
use crate::inference::load::{MODEL, model_on_device};
use crate::model::files::ModelFiles;
use crate::ops::{QA_SYSTEM, QaSystem};
use crate::serve::{self, Question, Served, ServerSettings};
use crate::text::{counted, quoted, with_article};

/// Serve models and QA systems over OpenAI's API
///
/// The routes are /v1/models, /v1/chat/completions and /v1/completions. A model's name is its stage's.
/// Adapters of one base model share one copy of it. The results must be up to date, so pass the same
/// --set or --locked as for the run.
#[derive(clap::Args)]
pub struct ServeArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
    /// The stages to serve. A stage with a matrix stands for all its arms
    #[arg(required = true)]
    stages: Vec<String>,
    /// The port to listen on. With 0, a free one is chosen
    #[arg(long, default_value = "8000")]
    port: u16,
    /// The address to listen on. With 0.0.0.0, other machines can connect
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// Require this key of every request
    #[arg(long, value_name = "KEY", env = "TUNEGRAPH_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// The most requests that may run or wait at once. Further ones get the status 429
    #[arg(long, value_name = "N", default_value = "256")]
    max_requests: NonZeroUsize,
    /// The number of threads that run the models [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

pub fn cmd_serve(args: &ServeArgs) -> Result<(), CommandError> {
    let workflow = args.pipeline.load_workflow_offline_if(args.runtime.offline)?;
    let store = args.pipeline.store()?;
    let engine =
        Engine::new(&workflow, &store, &WarningPrinter, args.runtime.run_options(&args.pipeline));
    let mut stages: IndexMap<String, (StoredOutput, Option<QaSystem>)> = IndexMap::new();
    for reference in &args.stages {
        for output in StoredOutput::find_all(&workflow, &engine, reference)? {
            let stage = &workflow.stages[output.stage_index];
            let kind = &output.artifact().kind;
            if kind != MODEL.0 && kind != QA_SYSTEM.0 {
                let kind = with_article(kind);
                return Err(CommandError::Usage(format!(
                    "`{}` is {kind}; serve a local model or a qa.system stage",
                    stage.name
                )));
            }
            let system = (kind == QA_SYSTEM.0).then(|| qa_system_of(stage)).transpose()?;
            stages.insert(stage.name.clone(), (output, system));
        }
    }
    let listener = TcpListener::bind((&*args.host, args.port)).with_context(|| {
        format!("could not listen on {}:{}; choose another --port or --host", args.host, args.port)
    })?;
    let pool =
        rayon::ThreadPoolBuilder::new().num_threads(args.threads.map_or(0, usize::from)).build()?;
    let engine = &engine;
    std::thread::scope(|scope| {
        pool.install(|| {
            let mut served = IndexMap::new();
            for (name, (output, system)) in &stages {
                let loaded = match system {
                    Some(system) => start_qa_system(scope, engine, output.stage_index, system),
                    None => (engine.files(output.stage_index, output.artifact()))
                        .and_then(|files| model_on_device(&ModelFiles(files), args.runtime.device))
                        .map(|model| Served::Model(model.into())),
                };
                served.insert(
                    name.clone(),
                    loaded.with_context(|| format!("could not load `{name}`"))?,
                );
            }
            let api_key = args.api_key.clone().filter(|key| !key.is_empty());
            announce(
                &listener,
                &served,
                bases::count_in_use(args.runtime.device),
                api_key.is_some(),
            )?;
            serve::serve(
                listener,
                served,
                ServerSettings { api_key, max_requests: args.max_requests.get() },
            )
        })
    })?;
    Ok(())
}

/// Opens a QA system on a thread of its own, where it answers one question at a time.
fn start_qa_system<'scope>(
    scope: &'scope std::thread::Scope<'scope, '_>,
    engine: &'scope Engine,
    stage_index: usize,
    system: &'scope QaSystem,
) -> Result<Served> {
    let (questions, asked) = mpsc::channel::<Question>();
    let (opened, outcome) = mpsc::channel();
    scope.spawn(move || {
        let result = engine.with_job(stage_index, |job| {
            let answerer = system.open(job)?;
            let _ = opened.send(Ok(()));
            for Question { text, answer } in
                asked.iter().filter(|question| !question.answer.is_closed())
            {
                let _ = answer.send(answerer.answer(&text));
            }
            Ok(())
        });
        let _ = opened.send(result);
    });
    outcome.recv()?.map(|()| Served::QaSystem(questions))
}

/// Prints the base URL on standard output, and the rest on standard error.
fn announce(
    listener: &TcpListener,
    served: &IndexMap<String, Served>,
    num_bases: usize,
    has_key: bool,
) -> Result<()> {
    let address = listener.local_addr()?;
    let mut notes = std::io::stderr();
    let bases = counted(num_bases, "base model");
    writeln!(notes, "serving {}, on {bases}; press Ctrl-C to stop", quoted(served.keys()))?;
    if !address.ip().is_loopback() && !has_key {
        writeln!(notes, "warning: anyone who can reach this machine can use them; set --api-key")?;
    }
    Ok(writeln!(std::io::stdout(), "http://{address}/v1")?)
}
