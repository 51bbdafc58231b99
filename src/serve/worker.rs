//! Generates the tokens of every request. Each model has a batch, and the batches take turns.

use std::sync::mpsc::Receiver;
use std::sync::{Arc, Weak};

use tokio::sync::mpsc::UnboundedSender;

use crate::model::generate::{LiveBatch, LiveRequest, NewToken};
use crate::model::{Model, OutOfDeviceMemory};

/// The index of a choice with its next token, or why its model failed.
pub type TokenEvent = Result<(usize, NewToken), String>;

/// One choice of a request.
pub struct QueuedSequence {
    /// The model's index among all that is served.
    pub model: usize,
    pub request: LiveRequest,
    pub listener: Listener,
}

pub struct Listener {
    pub choice: usize,
    pub events: UnboundedSender<TokenEvent>,
    /// The sequence is wanted for as long as this is alive.
    pub interest: Weak<()>,
}

/// Runs until nothing can be queued any more.
pub fn generate(models: &[Option<Arc<Model>>], queue: &Receiver<QueuedSequence>) {
    let mut batches: Vec<Option<LiveBatch<Listener>>> =
        models.iter().map(|model| model.as_deref().map(LiveBatch::new)).collect();
    loop {
        let mut first = None;
        if batches.iter().flatten().all(LiveBatch::is_idle) {
            let Ok(queued) = queue.recv() else { return };
            first = Some(queued);
        }
        for QueuedSequence { model, request, listener } in first.into_iter().chain(queue.try_iter())
        {
            if let Some(batch) = &mut batches[model] {
                batch.add(request, listener);
            }
        }
        for (batch, model) in batches.iter_mut().flatten().zip(models.iter().flatten()) {
            batch.cancel_if(|listener| listener.interest.strong_count() == 0);
            let result = batch
                .step(|listener, token| drop(listener.events.send(Ok((listener.choice, token)))));
            if let Err(error) = result.map_err(OutOfDeviceMemory::explain) {
                batch.cancel_if(|listener| {
                    let _ = listener.events.send(Err(format!("{error:#}")));
                    true
                });
                *batch = LiveBatch::new(model);
            }
        }
    }
}
