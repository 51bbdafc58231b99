//! The README and `docs/`: their examples, their links, and the two generated reference pages.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use regex::Regex;

use crate::common::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn every_pipeline_in_the_docs_has_no_mistakes() {
    let project = Project::new("");
    for template in ["sft", "countdown", "qa"] {
        project.succeed(&format!("init {template}"));
    }
    project.write("answers.jsonl", "");
    let mut checked = 0;
    for page in pages() {
        for block in fs::read_to_string(&page).unwrap().split("```yaml\n").skip(1) {
            project.write("p.yaml", block.split("```").next().unwrap());
            let output = project.command("check p.yaml").output().unwrap();
            assert!(
                output.status.success(),
                "{page:?}: {}",
                String::from_utf8_lossy(&output.stderr)
            );
            checked += 1;
        }
    }
    assert!(checked >= 6);
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let link = Regex::new(r"\]\(([^)\s]+)\)").unwrap();
    let mut checked = 0;
    let mut broken = vec![];
    for page in pages() {
        let prose = prose_lines(&page).join("\n");
        for found in link.captures_iter(&prose) {
            let target = &found[1];
            if target.contains("://") {
                continue;
            }
            checked += 1;
            if !resolves(&page, target) {
                broken.push(format!("{}: {target}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "broken links:\n{}", broken.join("\n"));
    assert!(checked >= 50);
}

#[test]
fn the_operator_reference_is_up_to_date() {
    let generated = Project::new("").succeed("ops --markdown");
    assert_up_to_date("docs/reference/operators.md", &generated);
}

#[test]
fn the_command_reference_is_up_to_date() {
    let commands = leaf_commands(&Project::new(""), "");
    assert_up_to_date("docs/reference/commands.md", &command_reference(&commands));
}

/// With `UPDATE_DOCS=1`, a stale page is rewritten instead of failing the test.
#[track_caller]
fn assert_up_to_date(page: &str, generated: &str) {
    let path = Path::new(ROOT).join(page);
    if fs::read_to_string(&path).is_ok_and(|stored| stored == generated) {
        return;
    }
    assert!(
        std::env::var("UPDATE_DOCS").is_ok_and(|value| value == "1"),
        "{page} is stale; run `UPDATE_DOCS=1 cargo test --release --test cli docs::`"
    );
    fs::write(path, generated).unwrap();
}

fn pages() -> Vec<PathBuf> {
    let docs = glob::glob(&format!("{ROOT}/docs/**/*.md")).unwrap().map(Result::unwrap);
    docs.chain([Path::new(ROOT).join("README.md")]).collect()
}

/// The lines of a page that are outside fenced code blocks.
fn prose_lines(page: &Path) -> Vec<String> {
    let mut in_code = false;
    let mut lines = vec![];
    for line in fs::read_to_string(page).unwrap().lines() {
        if line.trim_start().starts_with("```") {
            in_code = !in_code;
        } else if !in_code {
            lines.push(line.to_owned());
        }
    }
    lines
}

/// Whether a link on `page` leads to a file, and to one of its headings if it has an `#anchor`.
fn resolves(page: &Path, target: &str) -> bool {
    let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
    let path = if file.is_empty() { page.to_owned() } else { page.parent().unwrap().join(file) };
    if anchor.is_empty() {
        return path.exists();
    }
    path.is_file()
        && prose_lines(&path).iter().any(|line| heading_anchor(line).as_deref() == Some(anchor))
}

/// The anchor that GitHub gives this line, if it is a heading.
fn heading_anchor(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').strip_prefix(' ')?;
    let title = title.trim().to_lowercase().replace(' ', "-");
    Some(title.chars().filter(|&c| c.is_alphanumeric() || c == '-' || c == '_').collect())
}

/// One command's `--help`, parsed.
#[derive(Default)]
struct Help {
    /// Such as `cache gc`.
    command: String,
    about: String,
    usage: String,
    subcommands: Vec<Entry>,
    /// Positional arguments and options.
    arguments: Vec<Entry>,
}

/// An argument, option or subcommand, with its description unwrapped.
#[derive(PartialEq)]
struct Entry {
    name: String,
    description: String,
}

impl Help {
    fn of(project: &Project, command: &str) -> Self {
        // clap prints the values of environment variables, and wraps to the terminal's width.
        // A CUDA build may need the library path to start.
        let library_path = std::env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH");
        let mut process = project.command(&format!("{command} --help"));
        process.env_clear().envs(library_path).env("COLUMNS", "100").stdin(Stdio::null());
        Self::parse(command, &finish(&mut process, 0).0)
    }

    fn parse(command: &str, text: &str) -> Self {
        let (about, rest) = text.split_once("Usage: ").unwrap();
        let (usage, sections) = rest.split_once("\n\n").unwrap();
        let mut help = Self {
            command: command.to_owned(),
            about: paragraphs_on_one_line(about),
            usage: one_line(usage),
            ..Self::default()
        };
        let mut in_subcommands = false;
        for line in sections.lines().filter(|line| !line.trim().is_empty()) {
            let entries = if in_subcommands { &mut help.subcommands } else { &mut help.arguments };
            // clap indents a name by 2, or by 6 for an option with no short form. A description
            // follows after two spaces, or on lines that are indented further.
            match line.len() - line.trim_start().len() {
                0 => in_subcommands = line == "Commands:",
                1..=6 => {
                    let line = line.trim();
                    let (name, description) = line.split_once("  ").unwrap_or((line, ""));
                    let description = one_line(description);
                    entries.push(Entry { name: name.to_owned(), description });
                }
                _ => {
                    let entry = entries.last_mut().unwrap();
                    if line.trim() == "Possible values:" {
                        entry.description = with_full_stop(&entry.description);
                    }
                    entry.description = one_line(&format!("{} {line}", entry.description));
                }
            }
        }
        help.subcommands.retain(|entry| entry.name != "help");
        help.arguments.retain(|entry| entry.name != "-h, --help");
        help
    }
}

fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// clap leaves a command's summary without a full stop, so each paragraph is given one.
fn paragraphs_on_one_line(text: &str) -> String {
    let lines: Vec<&str> = text.lines().collect();
    let paragraphs: Vec<String> = lines
        .split(|line| line.trim().is_empty())
        .filter(|paragraph| !paragraph.is_empty())
        .map(|paragraph| with_full_stop(&one_line(&paragraph.join(" "))))
        .collect();
    paragraphs.join(" ")
}

fn with_full_stop(text: &str) -> String {
    format!("{}.", text.trim_end_matches('.'))
}

/// The help of every command at or below `command` that has no subcommands.
fn leaf_commands(project: &Project, command: &str) -> Vec<Help> {
    let help = Help::of(project, command);
    if help.subcommands.is_empty() {
        return vec![help];
    }
    help.subcommands
        .iter()
        .flat_map(|entry| leaf_commands(project, format!("{command} {}", entry.name).trim()))
        .collect()
}

/// The page `docs/reference/commands.md`. An option that several commands share is described once.
fn command_reference(commands: &[Help]) -> String {
    let is_shared = |entry: &Entry| {
        entry.name.starts_with('-')
            && commands.iter().filter(|help| help.arguments.contains(entry)).count() > 1
    };
    let mut blocks = vec![
        "# Commands".to_owned(),
        "This page is generated from `tunegraph COMMAND --help`.".to_owned(),
    ];
    let mut all_shared: Vec<&Entry> = vec![];
    for help in commands {
        let (shared, own): (Vec<&Entry>, Vec<&Entry>) =
            help.arguments.iter().partition(|entry| is_shared(entry));
        blocks.push(format!("## tunegraph {}", help.command));
        blocks.push(help.about.clone());
        blocks.push(format!("```text\n{}\n```", help.usage));
        if !own.is_empty() {
            blocks.push(table(&own));
        }
        if !shared.is_empty() {
            let names: Vec<String> =
                shared.iter().map(|entry| format!("`{}`", entry.name)).collect();
            blocks.push(format!("[Shared options](#shared-options): {}.", names.join(", ")));
        }
        for entry in shared {
            if !all_shared.contains(&entry) {
                all_shared.push(entry);
            }
        }
    }
    blocks.push("## Shared options".to_owned());
    blocks.push(table(&all_shared));
    blocks.join("\n\n") + "\n"
}

fn table(entries: &[&Entry]) -> String {
    let mut lines = vec!["| Argument | Meaning |".to_owned(), "|---|---|".to_owned()];
    for entry in entries {
        let name = entry.name.replace('|', "\\|");
        // clap shows an unset environment variable as `[env: NAME=]`.
        let description = entry.description.replace("=]", "]").replace('|', "\\|");
        lines.push(format!("| `{name}` | {description} |"));
    }
    lines.join("\n")
}
