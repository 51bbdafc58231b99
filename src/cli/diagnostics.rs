//! Renders the errors and warnings in a pipeline file as a compiler does, each under the line that it is about.

use std::borrow::Cow;
use std::io::Write;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Origin, Renderer, Snippet};

use super::terminal::printable;
use crate::engine::Workflow;
use crate::pipeline::diagnostic::{Diagnostic, Span};
use crate::pipeline::layers::FileLayers;
use crate::pipeline::locate;

/// Only this many are shown, because locating each one takes a pass over its file.
const MAX_DIAGNOSTICS: usize = 50;

/// A diagnostic together with the file and the bytes that it points to.
struct LocatedDiagnostic<'a> {
    diagnostic: &'a Diagnostic,
    path: Cow<'a, str>,
    file_text: &'a str,
    /// The bytes of `file_text` to underline, if the place is written in the file.
    range: Option<Range<usize>>,
}

/// Returns the errors as styled text, sorted by file and position, and without duplicates.
pub fn render(layers: &FileLayers, errors: &[Diagnostic]) -> String {
    render_as(&Level::ERROR, layers, errors)
}

/// Prints the pipeline's warnings, if it has any, to standard error.
pub fn print_warnings(workflow: &Workflow) {
    if !workflow.warnings.is_empty() {
        let text = render_as(&Level::WARNING, &workflow.pipeline.layers, &workflow.warnings);
        let _ = writeln!(anstream::stderr(), "{text}\n");
    }
}

fn render_as(level: &Level<'static>, layers: &FileLayers, diagnostics: &[Diagnostic]) -> String {
    let mut located: Vec<LocatedDiagnostic> = diagnostics
        .iter()
        .take(MAX_DIAGNOSTICS)
        .map(|diagnostic| LocatedDiagnostic::new(layers, diagnostic))
        .collect();
    located.sort_by_key(|one| (one.path.clone(), one.range.as_ref().map(|range| range.start)));
    located.dedup_by(|a, b| {
        a.path == b.path && a.range == b.range && a.diagnostic.message == b.diagnostic.message
    });
    let mut reports: Vec<String> =
        located.into_iter().map(|one| one.render(level.clone())).collect();
    if diagnostics.len() > MAX_DIAGNOSTICS {
        reports.push(format!("and {} more", diagnostics.len() - MAX_DIAGNOSTICS));
    }
    reports.join("\n\n")
}

impl<'a> LocatedDiagnostic<'a> {
    fn new(layers: &'a FileLayers, diagnostic: &'a Diagnostic) -> Self {
        let file = match &diagnostic.span {
            Span::Key(yaml_path) | Span::Value(yaml_path) => layers.file_defining(yaml_path),
            _ => layers.top(),
        };
        Self {
            diagnostic,
            path: file.path.to_string_lossy(),
            file_text: &file.text,
            range: locate::byte_range(&file.text, &diagnostic.span),
        }
    }

    fn render(self, level: Level<'static>) -> String {
        let Diagnostic { span, message, hint } = self.diagnostic;
        let title = level.primary_title(message);
        let group = match (span, self.range) {
            (Span::Argument(argument), _) => {
                title.element(Origin::path(format!("--set {argument}")))
            }
            (_, Some(range)) => {
                let snippet = Snippet::source(self.file_text).path(self.path);
                title.element(snippet.annotation(AnnotationKind::Primary.span(range)))
            }
            (_, None) => title.element(Origin::path(self.path)),
        };
        let help = hint.iter().map(|hint| Level::HELP.message(printable(hint)));
        Renderer::styled().render(&[group.elements(help)])
    }
}
