//! A run that is watched, and sent signals, while it goes.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Stdio};

use super::{Project, finish};

pub struct Running(Child, Lines<BufReader<ChildStderr>>);

impl Running {
    pub fn until(project: &Project, arguments: &str, words: &str) -> Self {
        Self::command_until(&mut project.command(&format!("run p.yaml --json {arguments}")), words)
    }

    pub fn command_until(command: &mut Command, words: &str) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains(words)), "it never said {words:?}");
        Self(child, lines)
    }

    pub fn signal(&self, name: &str) {
        finish(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.0.id())]), 0);
    }

    pub fn finish(self, status: i32) -> (String, String) {
        let said = self.1.map(Result::unwrap).collect();
        let output = self.0.wait_with_output().unwrap();
        assert_eq!(output.status.code().unwrap_or(-1), status, "{said}");
        (String::from_utf8(output.stdout).unwrap(), said)
    }
}
