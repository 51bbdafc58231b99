//! Writes a model's files, in Hugging Face's layout or as GGUF, together with its card.

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::DType;

use super::card::{self, CardFacts};
use super::history::ModelHistory;
use super::rounding::RoundingCheck;
use crate::cli::command_error::CommandError;
use crate::cli::staging::file_names;
use crate::cli::stored_output::StoredOutput;
use crate::engine::{Engine, Workflow};
use crate::inference::load::{MODEL, SETTINGS_FILE, read_precision};
use crate::model::config::NESTED_TEXT_MODEL;
use crate::model::files::{self, ModelFiles, ModelLocation, TEXT_FILES};
use crate::model::gguf::{GgufModel, Quantization, modelfile};
use crate::model::{Device, StoredModel, write_weights};
use crate::train::reward::REWARD_CONFIG;

pub enum ModelFormat {
    /// An adapter stays an adapter.
    AsStored,
    Merged,
    MergedBf16,
    /// A file with this name.
    Gguf(String, Quantization),
}

pub struct ModelExport<'a> {
    engine: &'a Engine<'a>,
    output: &'a StoredOutput,
    files: ModelFiles,
    model: StoredModel,
    history: ModelHistory,
}

impl<'a> ModelExport<'a> {
    pub fn new(
        workflow: &Workflow,
        engine: &'a Engine<'a>,
        output: &'a StoredOutput,
    ) -> Result<Self> {
        let files = ModelFiles(engine.files(output.stage_index, output.artifact())?);
        let model = StoredModel::open(&files)?;
        Ok(Self {
            history: ModelHistory::new(workflow, engine, output),
            engine,
            output,
            files,
            model,
        })
    }

    /// Writes the files to `staging`. Returns those in `destination` that belong to an earlier model.
    pub fn write(
        &self,
        format: &ModelFormat,
        staging: &Path,
        destination: &Path,
    ) -> Result<Vec<OsString>, CommandError> {
        let precision = read_precision(&self.files)?;
        if precision.is_quantized() {
            writeln!(
                std::io::stderr(),
                "note: the pipeline ran this model in {}. The export is for the base's stored weights, so its results may differ a little",
                serde_json::json!(precision).as_str().unwrap_or_default()
            )?;
        }
        let mut outdated = vec![];
        let mut card_name = card::file_name(destination).to_owned();
        let rounding = if let ModelFormat::Gguf(name, quantization) = format {
            // The usual names may belong to another file in the folder.
            let existing = std::fs::read_to_string(destination.join("Modelfile"));
            let is_taken = existing.is_ok_and(|text| !text.contains(&format!("./{name}\"")));
            let modelfile_name =
                if is_taken { format!("{name}.Modelfile") } else { "Modelfile".to_owned() };
            if is_taken {
                card_name = format!("{name}.md");
                writeln!(
                    std::io::stderr(),
                    "note: the folder has another Modelfile, so this one is {modelfile_name}"
                )?;
            }
            self.write_gguf(&staging.join(name), &modelfile_name, *quantization)?
        } else {
            ensure_not_source(&self.files, destination)?;
            let rounding = self.write_folder(format, staging)?;
            outdated = file_names(destination)?;
            outdated.retain(|name| {
                is_model_file(&name.to_string_lossy()) && !staging.join(name).exists()
            });
            rounding
        };
        let facts = CardFacts {
            history: &self.history,
            tokenizer: &self.model.tokenizer,
            is_adapter: staging.join(files::ADAPTER_CONFIG).exists(),
            format,
            rounding: rounding.as_ref(),
        };
        fs_err::write(staging.join(card_name), card::render(&facts)?)?;
        Ok(outdated)
    }

    fn write_gguf(
        &self,
        path: &Path,
        modelfile_name: &str,
        quantization: Quantization,
    ) -> Result<Option<RoundingCheck>> {
        let stage = &self.output.outcome.name;
        let gguf = GgufModel::new(&self.model, &self.files, stage).map_err(|error| {
            anyhow::anyhow!("`{stage}` cannot be written as GGUF: {error:#}; export it with --merge, and use llama.cpp's converter")
        })?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let modelfile = modelfile(&name, &self.model.tokenizer, self.history.has_plain_prompts())?;
        fs_err::write(path.with_file_name(modelfile_name), modelfile)?;
        if let Some(caveat) = gguf.caveat() {
            writeln!(std::io::stderr(), "note: {caveat}")?;
        }
        gguf.write(path, quantization)?;
        RoundingCheck::run(&self.files, &self.history, |precision| {
            gguf.read_back(path, Device::Auto, precision)
        })
    }

    /// Writes an adapter or merged weights, with the tokenizer and the generation config. A full model
    /// that needs no rounding, or a reward model, is copied as it is.
    fn write_folder(&self, format: &ModelFormat, folder: &Path) -> Result<Option<RoundingCheck>> {
        let adapter =
            self.model.adapter.as_ref().filter(|_| self.output.artifact().kind == MODEL.0);
        let is_rounded = matches!(format, ModelFormat::MergedBf16);
        match (format, adapter) {
            (ModelFormat::AsStored, Some(adapter)) => {
                if self.model.config.root_module == NESTED_TEXT_MODEL {
                    writeln!(
                        std::io::stderr(),
                        "note: the base also reads images, so load it for this adapter with `AutoModelForImageTextToText`"
                    )?;
                }
                adapter.write(folder, Some(&self.base_location()?))?
            }
            (_, None) if !is_rounded => {}
            _ => {
                let dtype = if is_rounded { DType::BF16 } else { DType::F32 };
                write_weights(&self.files, &self.model.merged_weights_as(dtype)?, folder)?;
            }
        }
        for (name, path) in &self.files.0 {
            if (adapter.is_none() && !is_rounded) || TEXT_FILES.contains(&name.as_str()) {
                // `fs::copy` would also copy the blob's read-only permission.
                let mut blob = fs_err::File::open(path)?;
                std::io::copy(&mut blob, &mut fs_err::File::create(folder.join(name))?)?;
            }
        }
        let read_back = |precision| {
            let names = file_names(folder)?.into_iter();
            let written =
                names.map(|name| (name.to_string_lossy().into_owned(), folder.join(name)));
            StoredModel::open(&ModelFiles(written.collect()))?.load_base(Device::Auto, precision)
        };
        if is_rounded {
            RoundingCheck::run(&self.files, &self.history, read_back)
        } else {
            Ok(None)
        }
    }

    /// A PEFT adapter must name a base model that exists outside the cache.
    fn base_location(&self) -> Result<ModelLocation> {
        let mut stored = self.output.artifact().files.iter();
        let weights = stored.find(|(name, file)| files::is_base_weights(name) && file.external);
        weights
            .and_then(|(_, file)| self.engine.source_by_hash(file.hash)?.model_location())
            .context("the adapter's base model was trained here, so the adapter alone is of no use; add --merge")
    }
}

/// Returns whether a program that loads a folder would take the file `name` for part of the model.
fn is_model_file(name: &str) -> bool {
    let settings =
        [files::CONFIG, files::ADAPTER_CONFIG, files::WEIGHT_INDEX, SETTINGS_FILE, REWARD_CONFIG];
    let is_weights = name.ends_with(".safetensors")
        && (name.starts_with("model") || !files::is_base_weights(name));
    is_weights || settings.contains(&name) || TEXT_FILES.contains(&name)
}

/// Refuses to write in the folder that the pipeline loads the model from.
fn ensure_not_source(files: &ModelFiles, folder: &Path) -> Result<(), CommandError> {
    let destination = fs_err::canonicalize(folder.join("."))?;
    let is_in_destination = |path: &Path| {
        path.with_file_name(".").canonicalize().is_ok_and(|parent| parent == destination)
    };
    if files.base_weight_shards().any(is_in_destination) {
        return Err(CommandError::Usage(format!(
            "{} holds the base model, which an export would replace; choose another --to",
            folder.display()
        )));
    }
    Ok(())
}
