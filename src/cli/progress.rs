//! What a run says while it works: bars on a terminal, and a plain line now and then elsewhere.

use std::collections::HashMap;
use std::io::Write;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use console::style;
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::display;
use super::failure::INTERRUPTED;
use crate::engine::{
    Interrupt, Observer, ProgressUpdate, ResolvedStage, StageOutcome, StageStatus, Workflow,
};
use crate::report::format;

const BETWEEN_DRAWS: Duration = Duration::from_millis(200);
const BETWEEN_LINES: Duration = Duration::from_secs(15);
const MOST_METRICS: usize = 4;
/// Counts that are worth a mention only if they are not 0.
const MISHAPS: [&str; 5] = ["dropped", "unusable", "cut_off", "shortened", "found_nothing"];

pub struct Progress {
    bars: MultiProgress,
    work: Mutex<HashMap<String, Work>>,
    width: usize,
}

/// For a command that shows no progress.
pub struct Warnings;

impl Observer for Warnings {
    fn warn(&self, _stage: &str, text: &str) {
        let _ = writeln!(std::io::stderr(), "warning: {}", display::printable(text));
    }
}

/// One count that rises.
struct Work {
    bar: Option<ProgressBar>,
    /// When it was first heard of, and how far it had come.
    first: (Instant, u64),
    done: u64,
    shown: Instant,
}

impl Progress {
    pub fn new(workflow: &Workflow) -> Self {
        Self {
            bars: MultiProgress::new(),
            work: Mutex::default(),
            width: display::name_width(workflow),
        }
    }

    /// Leaves as soon as every stage that trains has saved a checkpoint. Leaving sooner is safe too: a
    /// result is stored whole or not at all, and locks die with the process.
    pub fn exit_on_interrupt(&self, interrupt: Arc<Interrupt>) -> std::io::Result<()> {
        // Not SIGHUP, which `nohup` must be able to ignore.
        let (bars, mut signals) = (self.bars.clone(), Signals::new([SIGINT, SIGTERM])?);
        std::thread::spawn(move || {
            let doing = interrupt.request(signals.forever().next() == Some(SIGINT));
            let doing = doing.map(|doing| format!(", and {doing} (again to leave at once)"));
            let line = format!(
                "interrupted{}; the same command goes on from here",
                doing.unwrap_or_default()
            );
            let _ = bars.suspend(|| writeln!(std::io::stderr(), "{line}"));
            while interrupt.must_wait() && signals.pending().next().is_none() {
                std::thread::sleep(Duration::from_millis(10));
            }
            std::process::exit(INTERRUPTED.into())
        });
        Ok(())
    }

    pub fn say(&self, line: &str) {
        let _ = self.bars.suspend(|| writeln!(anstream::stderr(), "{line}"));
    }

    fn tell(&self, word: &str, stage: &str, detail: &str) {
        self.say(&display::stage_line(
            style(word.to_owned()).force_styling(true).cyan(),
            stage,
            self.width,
            detail,
        ));
    }

    pub fn end_work(&self, stage: &str) {
        let work = self.work.lock().unwrap_or_else(PoisonError::into_inner).remove(stage);
        work.and_then(|work| work.bar).iter().for_each(ProgressBar::finish_and_clear);
    }

    fn bar(&self, stage: &str) -> ProgressBar {
        let style = ProgressStyle::with_template("{prefix}  {bar:20.cyan} {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        self.bars.add(
            ProgressBar::no_length()
                .with_style(style)
                .with_prefix(format!("{:9}{stage:1$}", "", self.width)),
        )
    }
}

impl Observer for Progress {
    fn started(&self, step: &ResolvedStage, reason: &str) {
        self.end_work(&step.name);
        self.tell("running", &step.name, reason);
    }

    fn progress(&self, stage: &str, ProgressUpdate { done, total, unit, detail }: ProgressUpdate) {
        let (mut all, now) =
            (self.work.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        let work = all.entry(stage.to_owned()).or_insert(Work {
            bar: None,
            first: (now, done),
            done,
            shown: now,
        });
        if std::mem::replace(&mut work.done, done) > done {
            work.first = (now, done);
        }
        if now - work.shown < if self.bars.is_hidden() { BETWEEN_LINES } else { BETWEEN_DRAWS } {
            return;
        }
        work.shown = now;
        let amount = |amount: u64| {
            if unit == "bytes" { HumanBytes(amount).to_string() } else { amount.to_string() }
        };
        let count = format!(
            "{}{} {}",
            amount(done),
            total.map(|total| format!("/{}", amount(total))).unwrap_or_default(),
            unit.trim_start_matches("bytes")
        );
        let left = total.filter(|_| done > work.first.1).map(|total| {
            let each = (now - work.first.0).as_secs_f64() / (done - work.first.1) as f64;
            format!("{} left", format::duration(each * total.saturating_sub(done) as f64))
        });
        let message = Vec::from_iter(
            [count.trim(), detail]
                .into_iter()
                .chain(left.as_deref())
                .filter(|part| !part.is_empty()),
        )
        .join(", ");
        if self.bars.is_hidden() {
            return self.tell("", stage, &message);
        }
        let bar = work.bar.get_or_insert_with(|| self.bar(stage));
        bar.set_length(total.unwrap_or(u64::MAX));
        bar.set_position(done);
        bar.set_message(message);
    }

    fn info(&self, stage: &str, text: &str) {
        self.tell("", stage, text);
    }

    fn warn(&self, stage: &str, text: &str) {
        self.say(&display::stage_line(
            style("warning".to_owned()).force_styling(true).yellow(),
            stage,
            self.width,
            text,
        ));
    }

    fn finished(&self, outcome: &StageOutcome) {
        self.end_work(&outcome.name);
        let detail = match outcome.status {
            StageStatus::Ran => {
                let is_headline = |(name, value): &(String, String)| {
                    !name.contains('/') && (!MISHAPS.contains(&&**name) || value != "0")
                };
                let metrics = format::metrics(&outcome.metrics)
                    .into_iter()
                    .filter(is_headline)
                    .take(MOST_METRICS);
                metrics.fold(format::duration(outcome.seconds), |line, (name, value)| {
                    format!("{line}, {name} {value}")
                })
            }
            StageStatus::Cached if outcome.remote => outcome.reason.clone(),
            StageStatus::Cached => String::new(),
            _ => outcome.error.clone().unwrap_or(outcome.reason.clone()),
        };
        self.say(&display::stage_line(
            display::status(outcome),
            &outcome.name,
            self.width,
            &detail,
        ));
        outcome.notes.iter().for_each(|note| self.tell("note", &outcome.name, note));
    }
}
