//! Shows a run's progress on standard error: as bars on a terminal, and as occasional lines elsewhere.

use std::collections::HashMap;
use std::io::Write;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use console::style;
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressStyle};

use super::command_error::EXIT_INTERRUPTED;
use super::terminal;
use crate::engine::{Interrupt, Observer, ProgressUpdate, StageOutcome, StageStatus, Workflow};
use crate::platform::StopSignals;
use crate::report::format;

/// A command prints this while `cache gc` holds the cache's lock.
pub const WAITING_FOR_GC: &str = "waiting for `tunegraph cache gc` to end";

/// The time between redraws of a bar on a terminal.
const REDRAW_INTERVAL: Duration = Duration::from_millis(200);
/// The time between progress lines when standard error is not a terminal.
const LINE_INTERVAL: Duration = Duration::from_secs(15);
/// The line of a finished stage shows at most this many metrics.
const MAX_HEADLINE_METRICS: usize = 4;
/// These metrics count rows that went wrong, and are shown only when they are not 0.
const PROBLEM_COUNTS: [&str; 5] = ["dropped", "unusable", "cut_off", "shortened", "found_nothing"];

/// An observer that prints only warnings, for commands that show no progress.
pub struct WarningPrinter;

impl Observer for WarningPrinter {
    fn warn(&self, _stage: &str, text: &str) {
        let _ = writeln!(std::io::stderr(), "warning: {}", terminal::printable(text));
    }
}

/// An observer that prints every event of a run. Other output to standard error should go through
/// `print_line`, so that it does not garble the bars.
pub struct ProgressPrinter {
    bars: MultiProgress,
    /// The counter of each stage that is reporting progress, by the stage's name.
    counters: Mutex<HashMap<String, ProgressCounter>>,
    name_width: usize,
}

/// How far one stage has come with the work that it is counting.
struct ProgressCounter {
    /// The bar is made at the first redraw, so that brief work never shows one.
    bar: Option<ProgressBar>,
    /// The rate is measured from this time, when the count was `start_count`.
    start_time: Instant,
    start_count: u64,
    count: u64,
    last_shown: Instant,
}

impl ProgressPrinter {
    pub fn new(workflow: &Workflow) -> Self {
        Self {
            bars: MultiProgress::new(),
            counters: Mutex::default(),
            name_width: terminal::name_width(workflow),
        }
    }

    /// Starts a thread that ends the process after a signal to stop, once every training stage has
    /// saved a checkpoint. A second signal ends it at once. That is safe too, because results are
    /// stored atomically and file locks are released with the process.
    pub fn exit_on_interrupt(&self, interrupt: Arc<Interrupt>) -> std::io::Result<()> {
        let bars = self.bars.clone();
        let mut signals = StopSignals::listen()?;
        std::thread::spawn(move || {
            let is_ctrl_c = signals.wait();
            let cleanup = match interrupt.request(is_ctrl_c) {
                Some(work) => format!(", and {work} (interrupt again to exit at once)"),
                None => String::new(),
            };
            let line = format!("interrupted{cleanup}; run the same command to resume");
            let _ = bars.suspend(|| writeln!(std::io::stderr(), "{line}"));
            while interrupt.must_wait() && !signals.is_repeated() {
                std::thread::sleep(Duration::from_millis(10));
            }
            std::process::exit(EXIT_INTERRUPTED.into())
        });
        Ok(())
    }

    /// Prints a line above the bars.
    pub fn print_line(&self, line: &str) {
        let _ = self.bars.suspend(|| writeln!(anstream::stderr(), "{line}"));
    }

    /// Forgets the stage's counter and removes its bar.
    pub fn clear_stage(&self, stage: &str) {
        let counter = self.counters.lock().unwrap_or_else(PoisonError::into_inner).remove(stage);
        if let Some(bar) = counter.and_then(|counter| counter.bar) {
            bar.finish_and_clear();
        }
    }

    fn print_event(&self, label: &str, stage: &str, detail: &str) {
        let label = style(label.to_owned()).force_styling(true).cyan();
        self.print_line(&terminal::stage_line(label, stage, self.name_width, detail));
    }

    fn add_bar(&self, stage: &str) -> ProgressBar {
        let style = ProgressStyle::with_template("{prefix}  {bar:20.cyan} {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        // The indent puts the name in the same column as `terminal::stage_line` does.
        let prefix = format!("{:9}{stage:width$}", "", width = self.name_width);
        self.bars.add(ProgressBar::no_length().with_style(style).with_prefix(prefix))
    }
}

impl Observer for ProgressPrinter {
    fn started(&self, stage: &str, reason: &str) {
        self.clear_stage(stage);
        self.print_event("running", stage, reason);
    }

    fn progress(&self, stage: &str, update: ProgressUpdate) {
        let mut counters = self.counters.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        let counter =
            counters.entry(stage.to_owned()).or_insert(ProgressCounter::new(update.done, now));
        counter.set_count(update.done, now);

        let interval = if self.bars.is_hidden() { LINE_INTERVAL } else { REDRAW_INTERVAL };
        if now - counter.last_shown < interval {
            return;
        }
        counter.last_shown = now;
        let seconds_left = update.total.and_then(|total| counter.seconds_left(total, now));
        let message = progress_message(&update, seconds_left);
        if self.bars.is_hidden() {
            self.print_event("", stage, &message);
        } else {
            let bar = counter.bar.get_or_insert_with(|| self.add_bar(stage));
            bar.set_length(update.total.unwrap_or(u64::MAX));
            bar.set_position(update.done);
            bar.set_message(message);
        }
    }

    fn info(&self, stage: &str, text: &str) {
        self.print_event("", stage, text);
    }

    fn warn(&self, stage: &str, text: &str) {
        let label = style("warning".to_owned()).force_styling(true).yellow();
        self.print_line(&terminal::stage_line(label, stage, self.name_width, text));
    }

    fn finished(&self, outcome: &StageOutcome) {
        self.clear_stage(&outcome.name);
        let detail = match outcome.status {
            StageStatus::Ran => time_and_headline_metrics(outcome),
            StageStatus::Cached if outcome.remote => outcome.reason.clone(),
            StageStatus::Cached => String::new(),
            _ => outcome.error.clone().unwrap_or(outcome.reason.clone()),
        };
        let status = terminal::styled_status(outcome);
        self.print_line(&terminal::stage_line(status, &outcome.name, self.name_width, &detail));
        for note in &outcome.notes {
            self.print_event("note", &outcome.name, note);
        }
    }
}

impl ProgressCounter {
    fn new(count: u64, now: Instant) -> Self {
        Self { bar: None, start_time: now, start_count: count, count, last_shown: now }
    }

    fn set_count(&mut self, count: u64, now: Instant) {
        // A count that falls belongs to new work, whose rate is measured afresh.
        if count < self.count {
            self.start_time = now;
            self.start_count = count;
        }
        self.count = count;
    }

    /// Estimates the time to reach `total` at the rate so far, if there has been any progress.
    fn seconds_left(&self, total: u64, now: Instant) -> Option<f64> {
        if self.count <= self.start_count {
            return None;
        }
        let seconds_per_item =
            (now - self.start_time).as_secs_f64() / (self.count - self.start_count) as f64;
        Some(seconds_per_item * total.saturating_sub(self.count) as f64)
    }
}

/// Returns a message such as `30/100 steps, loss 1.2, 45s left`.
fn progress_message(update: &ProgressUpdate, seconds_left: Option<f64>) -> String {
    let format_amount = |amount: u64| {
        if update.unit == "bytes" { HumanBytes(amount).to_string() } else { amount.to_string() }
    };
    let out_of = update.total.map(|total| format!("/{}", format_amount(total))).unwrap_or_default();
    // `HumanBytes` writes its own unit.
    let unit = update.unit.trim_start_matches("bytes");
    let count = format!("{}{out_of} {unit}", format_amount(update.done));
    let time_left = seconds_left.map(|seconds| format!("{} left", format::duration(seconds)));

    let mut parts = vec![count.trim(), update.detail];
    parts.extend(time_left.as_deref());
    parts.retain(|part| !part.is_empty());
    parts.join(", ")
}

/// Returns how long the stage ran, and its first few metrics that are not for a single group.
fn time_and_headline_metrics(outcome: &StageOutcome) -> String {
    let headlines = format::metrics(&outcome.metrics).into_iter().filter(|(name, value)| {
        let is_zero_problem_count = PROBLEM_COUNTS.contains(&name.as_str()) && value == "0";
        !name.contains('/') && !is_zero_problem_count
    });
    let mut parts = vec![format::duration(outcome.seconds)];
    for (name, value) in headlines.take(MAX_HEADLINE_METRICS) {
        parts.push(format!("{name} {value}"));
    }
    parts.join(", ")
}
