//! Finds the keys and hashes that a project's pipelines and lock files mention.
//!
//! The files are searched as text, so that one with a typo, or one that has never run, counts too.

use std::path::Path;

use crate::pipeline::layers::read_text;
use crate::store::gc::MentionedHashes;

/// Files are looked for this many folders below the project's.
const MAX_DEPTH: usize = 6;

/// Adds what `path` mentions, if it can be read.
pub fn add_file(mentions: &mut MentionedHashes, path: &Path) {
    mentions.add(&read_text(path).unwrap_or_default());
}

/// Adds what the YAML and lock files in `project` mention. Hidden folders and links are not entered.
pub fn add_project(mentions: &mut MentionedHashes, project: &Path) {
    let mut folders = vec![(project.to_owned(), 0)];
    while let Some((folder, depth)) = folders.pop() {
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            let path = entry.path();
            let extension = path.extension().unwrap_or_default();
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
                folders.extend((!is_hidden && depth < MAX_DEPTH).then_some((path, depth + 1)));
            } else if ["yaml", "yml", "lock"].iter().any(|wanted| extension == *wanted)
                && path.is_file()
            {
                add_file(mentions, &path);
            }
        }
    }
}
