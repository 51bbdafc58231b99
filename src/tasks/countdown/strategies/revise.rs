//! The model goes on writing after its answer has been marked wrong.

use super::{Outcome, Strategy, Ticket, Trial, Wanted};
use crate::tasks::countdown::WRONG_MARK;
use crate::tasks::countdown::verifier::{Verdict, answer};

pub fn revise(strategy: &Strategy, mut trial: Trial) -> Result<Outcome, Wanted> {
    let feedback = strategy.feedback.as_deref().unwrap_or(WRONG_MARK);
    let (mut transcript, mut latest) = (String::new(), None);
    for (attempt, ticket) in strategy.tickets().into_iter().enumerate() {
        let after = if attempt == 0 { String::new() } else { transcript.clone() + feedback };
        let drawn = trial.draw(vec![Ticket { after: after.clone(), ..ticket }])?.pop();
        let Some(said) =
            drawn.map(|sample| &sample.completion).filter(|said| !said.tokens.is_empty())
        else {
            break;
        };
        (transcript, latest) = (after + &said.text, answer(&said.text).or(latest));
        if trial.verdict(latest) == Verdict::Right || !trial.has_calls_left() {
            break;
        }
    }
    Ok(trial.end_with(&transcript, latest))
}
