//! The settings that a model's chat template is rendered with, whatever the row.

use std::path::Path;

use anyhow::{Context, Result};
use chrono::NaiveDate;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::model::files::{CHAT_SETTINGS, ModelFiles};

/// Today's date would change a result without changing its key. This one is what Llama 3's
/// templates write when they have no clock.
const DEFAULT_DATE: NaiveDate = NaiveDate::from_ymd_opt(2024, 7, 26).expect("it is a date");

/// The contents of `CHAT_SETTINGS`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ChatSettings {
    pub chat_template_kwargs: Map<String, Value>,
    pub date: Option<NaiveDate>,
}

impl ChatSettings {
    /// Reads the model's settings, which are the defaults if it has no such file.
    pub fn read(files: &ModelFiles) -> Result<Self> {
        let settings: Option<Self> =
            serde_json::from_value(files.json(CHAT_SETTINGS)?).context(CHAT_SETTINGS)?;
        Ok(settings.unwrap_or_default())
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let mut settings = serde_json::to_value(self)?;
        settings.sort_all_objects();
        Ok(fs_err::write(folder.join(CHAT_SETTINGS), format!("{settings:#}\n"))?)
    }

    /// Returns the date that `strftime_now` formats.
    pub fn date(&self) -> NaiveDate {
        self.date.unwrap_or(DEFAULT_DATE)
    }
}
