//! The value of a parameter such as `grader`: a name, a map, or a list of them.

use serde::Serializer;

use super::GraderContext;
use super::part::{GraderKind, GraderPart};
use crate::engine::{Source, SourceResolver};
use crate::grading::weighted_sum::WeightedSum;
use crate::ops::prelude::*;

/// One or more graders, whose scores are added up.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(from = "Vec<NameOrSettings>")]
pub struct GraderList(pub Vec<GraderPart>);

// A grader as the pipeline writes it.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum NameOrSettings {
    Name(GraderKind),
    Settings(Box<GraderPart>),
}

impl From<Vec<NameOrSettings>> for GraderList {
    fn from(entries: Vec<NameOrSettings>) -> Self {
        let parts = entries.into_iter().map(|entry| match entry {
            NameOrSettings::Name(kind) => GraderPart::new(kind),
            NameOrSettings::Settings(part) => *part,
        });
        Self(parts.collect())
    }
}

/// The shortest spelling is the one that goes into the cache key, so all spellings share a key.
impl Serialize for GraderList {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let shortest = |part: &GraderPart| {
            let mut settings = part.given_settings();
            // Raising a timeout must not lose a stage's checkpoint.
            settings.shift_remove("timeout");
            if settings.len() == 1 { json!(part.kind) } else { settings.into() }
        };
        match &self.0[..] {
            [only] => shortest(only).serialize(serializer),
            parts => serializer.collect_seq(parts.iter().map(shortest)),
        }
    }
}

impl GraderList {
    pub fn of(kind: GraderKind) -> Self {
        Self(vec![GraderPart::new(kind)])
    }

    pub fn uses(&self, kind: GraderKind) -> bool {
        self.0.iter().any(|part| part.kind == kind)
    }

    /// Whether it is the `countdown` grader alone, with no settings.
    pub fn is_plain_countdown(&self) -> bool {
        json!(self) == "countdown"
    }

    /// Returns the path of a part's settings under `with`, such as `grader.1`.
    pub fn path_of(&self, parameter: &str, index: usize) -> String {
        if self.0.len() == 1 { parameter.to_owned() } else { format!("{parameter}.{index}") }
    }

    /// Returns the command line of each `command` grader.
    pub fn commands(&self) -> Vec<Vec<String>> {
        self.0.iter().filter_map(|part| part.run.clone()).collect()
    }

    /// Returns the files that the `command` graders read.
    pub fn sources(&self, resolver: &SourceResolver, parameter: &str) -> Result<Vec<Source>> {
        let mut sources = vec![];
        for (index, part) in self.0.iter().enumerate() {
            if let Some(program) = part.program() {
                sources.extend(program.sources(resolver, &self.path_of(parameter, index))?);
            }
        }
        Ok(sources)
    }

    pub fn open<'a>(
        &'a self,
        context: &GraderContext<'a>,
        parameter: &str,
    ) -> Result<WeightedSum<'a>> {
        let parts = self.0.iter().enumerate().map(|(index, part)| {
            part.open(context, &self.path_of(parameter, index), self.0.len() == 1)
        });
        Ok(WeightedSum(parts.collect::<Result<_>>()?))
    }
}
