//! Starts the work for one request, and yields its text piece by piece. Dropping it ends the work.

use std::sync::{Arc, mpsc};

use anyhow::Result;
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::error::ApiError;
use super::request::{ApiRequest, Input};
use super::worker::{Listener, QueuedSequence, TokenEvent};
use super::{Question, Served};
use crate::inference::reply_stream::{ReplyDelta, ReplyStream};
use crate::model::Model;
use crate::model::generate::{FinishReason, LiveRequest, NewToken};
use crate::model::text::messages::content;
use crate::ops::QaAnswer;

pub struct Reply {
    source: ReplySource,
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    /// How a QA system came to its answer.
    pub qa_details: Option<Value>,
    _permit: OwnedSemaphorePermit,
}

enum ReplySource {
    Model(Generation),
    /// This is `None` once the answer has been given out.
    QaSystem(Option<oneshot::Receiver<Result<QaAnswer>>>),
}

struct Generation {
    model: Arc<Model>,
    events: UnboundedReceiver<TokenEvent>,
    /// Each choice that has not finished, with what keeps its `Listener::interest` alive.
    choices: Vec<Option<(ReplyStream, Arc<()>)>>,
    wants_log_probs: bool,
}

/// The next piece of one choice.
#[derive(Default)]
pub struct ChoiceDelta {
    pub index: usize,
    pub text: ReplyDelta,
    pub log_probs: Vec<TokenLogProbs>,
}

pub struct TokenLogProbs {
    pub token: String,
    pub log_prob: f32,
    pub top_tokens: Vec<(String, f32)>,
}

impl Reply {
    /// `index` is the place of `served` among all that is served.
    pub fn start(
        queue: &mpsc::Sender<QueuedSequence>,
        index: usize,
        served: &Served,
        request: &ApiRequest,
        permit: OwnedSemaphorePermit,
    ) -> Result<Self, ApiError> {
        let (source, prompt_tokens) = match served {
            Served::Model(model) => start_generation(queue, index, model, request)?,
            Served::QaSystem(questions) => (ask(questions, request)?, 0),
        };
        Ok(Self { source, prompt_tokens, completion_tokens: 0, qa_details: None, _permit: permit })
    }

    /// Waits for the next piece. Returns `None` once every choice has finished.
    pub async fn next(&mut self) -> Result<Option<ChoiceDelta>, ApiError> {
        match &mut self.source {
            ReplySource::Model(generation) => {
                while generation.choices.iter().any(Option::is_some) {
                    let event = generation.events.recv().await.unwrap_or(Err(STOPPED.to_owned()));
                    let (index, token) = event.map_err(ApiError::internal)?;
                    if let Some(delta) =
                        generation.add(index, &token).map_err(ApiError::internal)?
                    {
                        self.completion_tokens += 1;
                        return Ok(Some(delta));
                    }
                }
                Ok(None)
            }
            ReplySource::QaSystem(pending) => {
                let Some(pending) = pending.take() else { return Ok(None) };
                let answer = pending
                    .await
                    .map_err(|_| ApiError::internal(STOPPED))?
                    .map_err(ApiError::internal)?;
                self.qa_details = serde_json::to_value(&answer).ok();
                let finish = Some(FinishReason::EndOfText);
                let text = ReplyDelta { content: answer.answer, finish, ..ReplyDelta::default() };
                Ok(Some(ChoiceDelta { text, ..ChoiceDelta::default() }))
            }
        }
    }
}

const STOPPED: &str = "the model has stopped";

/// Queues every choice, and returns their source with the number of tokens in the prompts.
fn start_generation(
    queue: &mpsc::Sender<QueuedSequence>,
    index: usize,
    model: &Arc<Model>,
    request: &ApiRequest,
) -> Result<(ReplySource, usize), ApiError> {
    let inputs: Vec<_> = request
        .inputs
        .iter()
        .map(|input| request.encode(input, model))
        .collect::<Result<_, _>>()?;
    let (sender, events) = unbounded_channel();
    let mut choices = vec![];
    for input in inputs.iter().flat_map(|input| std::iter::repeat_n(input, request.num_samples)) {
        let interest = Arc::new(());
        let listener = Listener {
            choice: choices.len(),
            events: sender.clone(),
            interest: Arc::downgrade(&interest),
        };
        let live = LiveRequest {
            prompt: input.tokens.clone(),
            eos_tokens: input.eos_tokens.clone(),
            sampling: request.sampling,
            seed: request.seed.at(choices.len()),
            max_new_tokens: input.max_new_tokens,
            num_top_tokens: request.num_top_tokens.unwrap_or(0),
        };
        choices.push(Some((
            ReplyStream::new(&input.tokens, input.format.clone(), request.stop.clone()),
            interest,
        )));
        queue
            .send(QueuedSequence { model: index, request: live, listener })
            .map_err(|_| ApiError::internal(STOPPED))?;
    }
    let wants_log_probs = request.num_top_tokens.is_some();
    let generation = Generation { model: model.clone(), events, choices, wants_log_probs };
    Ok((ReplySource::Model(generation), inputs.iter().map(|input| input.tokens.len()).sum()))
}

/// Gives a QA system the prompt, or the last message of a conversation.
fn ask(questions: &mpsc::Sender<Question>, request: &ApiRequest) -> Result<ReplySource, ApiError> {
    let text = match &request.inputs[..] {
        [Input::Text(text)] => text,
        [Input::Chat(chat)] if chat.tools.is_empty() => chat.messages.last().map_or("", content),
        _ => "",
    };
    if text.trim().is_empty() || request.num_samples > 1 || request.num_top_tokens.is_some() {
        let message = "a QA system takes one question as text, without `n`, `tools` or `logprobs`";
        return Err(ApiError::invalid(request.input_field(), message));
    }
    let (answer, pending) = oneshot::channel();
    questions
        .send(Question { text: text.to_owned(), answer })
        .map_err(|_| ApiError::internal(STOPPED))?;
    Ok(ReplySource::QaSystem(Some(pending)))
}

impl Generation {
    /// Returns `None` for a token that was generated after its choice had reached a stop string.
    fn add(&mut self, index: usize, new: &NewToken) -> Result<Option<ChoiceDelta>> {
        let Some((stream, _)) = &mut self.choices[index] else { return Ok(None) };
        let tokenizer = &self.model.tokenizer;
        let text = stream.push(tokenizer, new)?;
        if text.finish.is_some() {
            self.choices[index] = None;
        }
        let mut log_probs = vec![];
        if self.wants_log_probs && new.finish != Some(FinishReason::EndOfText) {
            let spell = |&(token, log_prob): &(u32, f32)| {
                Ok((tokenizer.decode_fragment(&[token])?, log_prob))
            };
            let (token, log_prob) = spell(&(new.token, new.log_prob))?;
            let top_tokens = new.top_tokens.iter().map(spell).collect::<Result<_>>()?;
            log_probs.push(TokenLogProbs { token, log_prob, top_tokens });
        }
        Ok(Some(ChoiceDelta { index, text, log_probs }))
    }
}
