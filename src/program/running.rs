//! Sends rows to a running program, and holds it to one line of JSON in reply to each.

use std::io::{self, Cursor, ErrorKind};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use serde_json::Value;

use super::files::ProgramFiles;
use super::pipes::{self, InputRows, StderrTail};
use crate::platform::{ProcessGroup, fatal_signal};
use crate::table::{MAX_ROW_BYTES, Row, Table};
use crate::text::{command_line, counted, shorten};

/// Waits are counted in steps of this length, so the time that tunegraph is suspended does not count.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A program's exit and the end of its output may be this far apart.
const GRACE: Duration = Duration::from_secs(2);
/// tunegraph waits this long for a signal that has killed a program to reach it too.
const SIGNAL_DELAY: Duration = Duration::from_millis(200);
/// A message quotes at most this many characters of a row, a reply or a command.
const MAX_QUOTED_CHARS: usize = 120;

/// A program that has been started. Dropping it kills it, and the processes that it started.
pub struct RunningProgram {
    /// The command line, for messages.
    label: String,
    child: Child,
    group: ProcessGroup,
    /// Sends rows to standard input. It is `None` once that is closed.
    input: Option<Sender<InputRows>>,
    output: Receiver<Vec<u8>>,
    stderr: StderrTail,
    timeout: Duration,
    files: ProgramFiles,
    reply_count: usize,
}

/// What came of waiting for a line of output.
enum Output {
    Line(Vec<u8>),
    Ended,
    TimedOut,
}

impl RunningProgram {
    pub(super) fn start(
        run: &[String],
        folder: &Path,
        timeout: Duration,
        files: ProgramFiles,
    ) -> Result<Self> {
        let (program, arguments) = run.split_first().context("`run` names no program")?;
        let label = shorten(&command_line(run), MAX_QUOTED_CHARS);
        let folder = std::path::absolute(folder.join("."))?;
        let executable = if program.contains('/') { folder.join(program) } else { program.into() };
        let mut command = Command::new(executable);
        command.args(arguments).current_dir(&folder).env("PYTHONUNBUFFERED", "1");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut group = ProcessGroup::new()?;
        let mut child = group.spawn(&mut command).map_err(|error| {
            anyhow!(
                "`{label}` cannot be started: {error}; {}",
                start_hint(program, &folder, &error)
            )
        })?;
        Ok(Self {
            input: Some(pipes::write_input(child.stdin.take().context("no standard input")?)),
            output: pipes::read_lines(child.stdout.take().context("no standard output")?),
            stderr: StderrTail::new(child.stderr.take().context("no standard error")?),
            label,
            child,
            group,
            timeout,
            files,
            reply_count: 0,
        })
    }

    /// Sends `rows`, and returns the reply to each. It may be called many times.
    pub fn ask(&mut self, rows: &[Row]) -> Result<Vec<Value>> {
        self.ensure_no_line_waits()?;
        let mut lines = vec![];
        for row in rows {
            serde_json::to_writer(&mut lines, row)?;
            lines.push(b'\n');
        }
        self.send(Box::new(Cursor::new(lines)));
        let mut replies = vec![];
        for row in rows {
            replies.push(self.next_reply().with_context(|| {
                let row = Value::from(row.clone()).to_string();
                format!("the row {}", shorten(&row, MAX_QUOTED_CHARS))
            })?);
        }
        self.ensure_no_line_waits()?;
        Ok(replies)
    }

    /// Streams all of `table` to the program, and then closes its input. The program thus need not
    /// flush its replies. Call `next_reply` once for each row.
    pub fn send_last(&mut self, table: &Table) -> Result<()> {
        self.send(Box::new(fs_err::File::open(&table.path)?));
        self.input = None;
        Ok(())
    }

    /// Waits for the reply to the first row that has none yet.
    pub fn next_reply(&mut self) -> Result<Value> {
        let problem = match self.next_output() {
            Output::Line(line) => match parse_reply(&line) {
                Ok(reply) => {
                    self.reply_count += 1;
                    return Ok(reply);
                }
                Err(error) => error.to_string(),
            },
            Output::Ended => {
                let end =
                    self.wait_for_exit(GRACE).map_or("closed its output".to_owned(), describe_exit);
                let answered = counted(self.reply_count, "row");
                format!(
                    "it {end} after answering {answered}, and it must answer every row with one line"
                )
            }
            Output::TimedOut => format!(
                "it gave no reply within {:?}; it must end each reply with a line break and flush \
                 its output, without waiting for more rows. If it is only slow, raise `timeout`. If some \
                 rows hang it, have it give up on them and answer null",
                self.timeout
            ),
        };
        Err(self.error(problem))
    }

    /// Closes the program's input, and fails unless it then exits with status 0 and prints nothing more.
    pub fn finish(&mut self) -> Result<()> {
        self.input = None;
        let status = match self.next_output() {
            Output::Line(line) => return Err(self.extra_line_error(&line)),
            Output::Ended => self.wait_for_exit(self.timeout),
            Output::TimedOut => None,
        };
        let problem = match status {
            Some(status) if status.success() => {
                self.kill();
                return self.files.ensure_none_is_new();
            }
            Some(status) => format!("it {} after its last reply", describe_exit(status)),
            None => format!(
                "it was still running {:?} after its last reply; it must exit when its input ends",
                self.timeout
            ),
        };
        Err(self.error(problem))
    }

    /// Kills the program, and returns an error that names it, states `problem`, and quotes the last
    /// lines of its standard error.
    pub fn error(&mut self, problem: String) -> Error {
        self.kill();
        let mut message = format!("`{}` failed: {problem}", self.label);
        let lines = self.stderr.last_lines(GRACE);
        if !lines.is_empty() {
            message += &format!("\nthe end of its standard error:\n  {}", lines.join("\n  "));
        }
        anyhow!(message)
    }

    fn send(&self, rows: InputRows) {
        // A program that takes no more input is found out by its missing replies.
        if let Some(input) = &self.input {
            let _ = input.send(rows);
        }
    }

    fn next_output(&mut self) -> Output {
        let mut waited = Duration::ZERO;
        let mut waited_since_exit = Duration::ZERO;
        loop {
            match self.output.recv_timeout(POLL_INTERVAL) {
                Ok(line) => return Output::Line(line),
                Err(RecvTimeoutError::Disconnected) => return Output::Ended,
                Err(RecvTimeoutError::Timeout) if self.exit_status().is_some() => {
                    waited_since_exit += POLL_INTERVAL;
                }
                Err(RecvTimeoutError::Timeout) => waited += POLL_INTERVAL,
            }
            // A process that the program left behind may hold the pipe open.
            if waited_since_exit >= GRACE {
                return Output::Ended;
            }
            if waited >= self.timeout {
                return Output::TimedOut;
            }
        }
    }

    fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    fn wait_for_exit(&mut self, limit: Duration) -> Option<ExitStatus> {
        let mut waited = Duration::ZERO;
        while self.exit_status().is_none() && waited < limit {
            std::thread::sleep(POLL_INTERVAL);
            waited += POLL_INTERVAL;
        }
        let status = self.exit_status()?;
        // Slurm signals each process of a job in turn, and the stage must then count as interrupted.
        if fatal_signal(status).is_some() {
            std::thread::sleep(SIGNAL_DELAY);
        }
        Some(status)
    }

    /// Fails if the program has printed a line although every row has its reply.
    fn ensure_no_line_waits(&mut self) -> Result<()> {
        match self.output.try_recv() {
            Ok(line) => Err(self.extra_line_error(&line)),
            Err(_) => Ok(()),
        }
    }

    fn extra_line_error(&mut self, line: &[u8]) -> Error {
        self.error(format!(
            "it printed more lines than the {} that it was sent, such as {}; it must answer each \
             row with one line, and print anything else to standard error",
            counted(self.reply_count, "row"),
            quote(line)
        ))
    }

    fn kill(&mut self) {
        self.group.kill();
        // The program itself may have left the group.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for RunningProgram {
    fn drop(&mut self) {
        self.kill();
    }
}

fn parse_reply(line: &[u8]) -> Result<Value> {
    if line.len() > MAX_ROW_BYTES {
        return Err(anyhow!("it printed a line of over {} MB", MAX_ROW_BYTES >> 20));
    }
    serde_json::from_slice(line).map_err(|_| {
        let text = String::from_utf8_lossy(line);
        let is_not_finite = ["NaN", "Infinity"].iter().any(|word| text.contains(word))
            || ["nan", "inf", "-inf"].contains(&text.trim());
        let hint = if is_not_finite {
            "JSON has no NaN or infinity, so answer null where there is no number"
        } else {
            "print each reply as JSON on one line, and anything else to standard error"
        };
        anyhow!("it printed {}, which is not JSON; {hint}", quote(line))
    })
}

fn quote(line: &[u8]) -> String {
    match String::from_utf8_lossy(line).trim() {
        "" => "an empty line".to_owned(),
        text => format!("`{}`", shorten(text, MAX_QUOTED_CHARS)),
    }
}

fn describe_exit(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with status {code}"),
        None => format!("was killed by signal {}", fatal_signal(status).unwrap_or_default()),
    }
}

/// Suggests what to do about a program that could not be started.
fn start_hint(program: &str, folder: &Path, error: &io::Error) -> String {
    if program.contains('/') || error.kind() != ErrorKind::NotFound {
        "a script must be executable and start with a `#!` line, or else follow its interpreter, \
         as in [python, reward.py]"
            .to_owned()
    } else if folder.join(program).is_file() {
        format!("for the file in the pipeline's folder, write ./{program}")
    } else {
        "install it, or add its folder to PATH".to_owned()
    }
}
