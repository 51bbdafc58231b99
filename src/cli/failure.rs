//! Every way that a command can fail, with its message and its exit status.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Level, Origin, Renderer, Snippet};
use console::style;

use super::display::printable;
use crate::pipeline::diagnostic::{Diagnostic, Span};
use crate::pipeline::layers::Layers;
use crate::pipeline::locate;

/// Finding a mistake's line takes a pass over the file.
const MOST_SHOWN: usize = 50;
pub const INTERRUPTED: u8 = 130;

pub enum Failure {
    Interrupted,
    Arguments(clap::Error),
    Usage(String),
    Mistakes(Arc<Layers>, Vec<Diagnostic>),
    Error(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Error(error.into())
    }
}

impl Failure {
    pub fn report(self) -> ExitCode {
        let plain = |message: &str| {
            format!("{}: {}", style("error").for_stderr().red().bold(), printable(message))
        };
        let (status, message) = match self {
            Self::Arguments(error) => {
                let _ = error.print();
                return ExitCode::from(error.exit_code() as u8);
            }
            Self::Interrupted => return ExitCode::from(INTERRUPTED),
            Self::Usage(message) => (2, plain(&message)),
            Self::Mistakes(layers, mistakes) => (2, render(&layers, &mistakes)),
            // The reader, such as `head`, has all that it wanted.
            Self::Error(error) if error.chain().any(is_broken_pipe) => return ExitCode::SUCCESS,
            Self::Error(error) => (1, plain(&format!("{error:#}"))),
        };
        let _ = writeln!(anstream::stderr(), "{message}");
        ExitCode::from(status)
    }
}

fn is_broken_pipe(error: &(dyn std::error::Error + 'static)) -> bool {
    let inner = error.downcast_ref().and_then(|error: &csv::Error| {
        if let csv::ErrorKind::Io(error) = error.kind() { Some(error) } else { None }
    });
    inner
        .or(error.downcast_ref())
        .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn render(layers: &Layers, mistakes: &[Diagnostic]) -> String {
    let mut located = Vec::from_iter(mistakes.iter().take(MOST_SHOWN).map(|mistake| {
        let file = match &mistake.span {
            Span::Key(place) | Span::Value(place) => layers.writer(place),
            _ => layers.top(),
        };
        let position = (file.path.to_string_lossy(), locate::span(&file.text, &mistake.span));
        (position, &file.text, mistake)
    }));
    located.sort_by_key(|((path, span), ..)| (path.clone(), span.as_ref().map(|span| span.start)));
    located.dedup_by(|(position, _, mistake), (other_position, _, other)| {
        position == other_position && mistake.message == other.message
    });
    let mut reports = Vec::from_iter(located.into_iter().map(
        |((path, span), text, Diagnostic { span: spot, message, hint })| {
            let title = Level::ERROR.primary_title(message);
            let group = match (spot, span) {
                (Span::Argument(argument), _) => {
                    title.element(Origin::path(format!("--set {argument}")))
                }
                (_, Some(span)) => title.element(
                    Snippet::source(text).path(path).annotation(AnnotationKind::Primary.span(span)),
                ),
                (_, None) => title.element(Origin::path(path)),
            };
            Renderer::styled().render(&[
                group.elements(hint.iter().map(|hint| Level::HELP.message(printable(hint))))
            ])
        },
    ));
    reports.extend(
        (mistakes.len() > MOST_SHOWN).then(|| format!("and {} more", mistakes.len() - MOST_SHOWN)),
    );
    reports.join("\n\n")
}
