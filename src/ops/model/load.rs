//! `model.load` finds a model's files in a folder or on the Hugging Face Hub, and checks them.

use std::collections::BTreeSet;
use std::path::PathBuf;

use chrono::NaiveDate;

use crate::engine::{Source, SourceResolver};
use crate::inference::load;
use crate::model::classifier::SentimentClassifier;
use crate::model::files::{
    self, ADAPTER_CONFIG, ADAPTER_WEIGHTS, CHAT_TEMPLATE, CONFIG, ModelFiles, TEXT_FILES,
    TOKENIZER, VOCABULARY, WEIGHT_INDEX, WEIGHTS,
};
use crate::model::text::chat_settings::ChatSettings;
use crate::model::text::messages::check_template_kwargs;
use crate::model::text::omissions::Omission;
use crate::model::{Device, Precision, StoredModel};
use crate::ops::prelude::*;
use crate::services::hub::{HubRepo, HubSnapshot};
use crate::text::shorten;

/// Loads a language model from safetensors, or a PEFT adapter with its base model.
///
/// The families are Llama, Mistral, Qwen2, Qwen3, Qwen3.5, Gemma 2, Gemma 3, Gemma 4, Phi-3, OLMo 2,
/// OLMo 3, SmolLM3 and Granite. The files are not copied. The chat settings stay with the model through
/// training and export. It also loads a DistilBERT sentiment classifier, for use in a gate.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ModelLoad {
    /// A model id on the Hugging Face Hub, or a folder.
    #[schemars(extend("x-execution-only" = true))]
    source: String,
    /// A branch, tag or commit on the Hub. Defaults to `main`.
    #[serde(default)]
    #[schemars(extend("x-execution-only" = true))]
    revision: Option<String>,
    /// The Hub id or folder of an adapter's base model. Defaults to the one in the adapter's config.
    #[serde(default)]
    #[schemars(extend("x-execution-only" = true))]
    base: Option<String>,
    /// How frozen weights are held. `int8` and `int4` quantise them on loading, for training,
    /// scoring and generation alike. Trained weights are always f32.
    #[serde(default)]
    precision: Precision,
    /// A Jinja file to use in place of the model's own chat template.
    #[serde(default)]
    #[schemars(extend("x-execution-only" = true))]
    chat_template: Option<String>,
    /// Variables for the chat template, such as `{enable_thinking: false}`. A row's column of the same
    /// name overrides them.
    #[serde(default)]
    chat_template_kwargs: Row,
    /// The date that a chat template takes for today, as YYYY-MM-DD. Defaults to 2024-07-26, so that
    /// results do not depend on the day of the run.
    #[serde(default)]
    date: Option<String>,
}

impl Operator for ModelLoad {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("model.load", [], [MODEL.output("model")])
    }

    fn check(&self, checker: &mut ParamChecker) {
        let folder = checker.path("source", &self.source);
        if checker.needs_files
            && !folder.is_dir()
            && (folder.exists() || !HubRepo::is_valid_id(&self.source))
        {
            checker.fail(
                "source",
                format!("{} is not a folder", folder.display()),
                "name the folder that holds config.json, or a hub id such \
                 as HuggingFaceTB/SmolLM2-135M",
            );
        }
        if checker.needs_files && folder.is_dir() {
            checker.warn_unused(&["revision"], "on a folder");
            if !folder.join(ADAPTER_CONFIG).exists() {
                checker.warn_unused(&["base"], "unless `source` is an adapter");
            }
        }
        if let Some(template) = &self.chat_template
            && checker.needs_files
            && !checker.path("chat_template", template).is_file()
        {
            checker.fail(
                "chat_template",
                format!("{} is not a file", shorten(template, 60)),
                "name a file that holds the template; \
                 a path is relative to the pipeline file, or with --set to the working directory",
            );
        }
        if let Err(error) = check_template_kwargs(&self.chat_template_kwargs) {
            checker.fail("chat_template_kwargs", error.to_string(), "write it without quotes");
        }
        if self.parse_date().is_err() {
            checker.fail("date", "`date` is not a date", "write it as in 2025-01-31");
        }
    }

    fn sources(&self, resolver: &SourceResolver) -> Result<Vec<Source>> {
        let folder = resolver.path("source", &self.source);
        let model = ModelLocation::find(resolver, folder, &self.source, self.revision.as_deref())?;

        // An adapter may share its folder with its base model. Otherwise the base is somewhere else.
        let is_adapter = model.has(ADAPTER_CONFIG);
        let has_base_weights = model.has(CONFIG) && (model.has(WEIGHTS) || model.has(WEIGHT_INDEX));
        let has_separate_base = is_adapter && (!has_base_weights || self.base.is_some());
        let base = if has_separate_base { &self.find_base(resolver, &model)? } else { &model };
        ensure!(base.has(CONFIG), "`{}` has no {CONFIG}, so it is not a model", self.source);

        // An adapter's own tokenizer takes precedence over that of its base model.
        let tokenizer = if model.has(TOKENIZER) { &model } else { base };
        let weight_files = base.weight_files(resolver)?;

        let mut sources = vec![base.source(resolver, CONFIG)?];
        for name in TEXT_FILES {
            if let Some(template) = self.chat_template.as_ref().filter(|_| name == CHAT_TEMPLATE) {
                sources.push(
                    resolver.file(name.to_owned(), &resolver.path("chat_template", template))?,
                );
            } else if let Some(location) = [tokenizer, base].into_iter().find(|at| at.has(name)) {
                sources.push(location.source(resolver, name)?);
            }
        }
        if !base.has(TOKENIZER) && base.has(VOCABULARY) {
            sources.push(base.source(resolver, VOCABULARY)?);
        }
        for name in &weight_files {
            sources.push(base.source(resolver, name)?);
        }
        if is_adapter {
            sources.push(model.source(resolver, ADAPTER_CONFIG)?);
            sources.push(model.source(resolver, ADAPTER_WEIGHTS)?);
        }
        Ok(sources)
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let paths = job.sources.iter().map(|source| Ok((source.name.clone(), job.locate(source)?)));
        let files = ModelFiles(paths.collect::<Result<_>>()?);

        // The model is opened only so that a broken one fails here, and not in a later stage.
        let context = || format!("could not load `{}`", self.source);
        if SentimentClassifier::is_in(&files).with_context(context)? {
            SentimentClassifier::load(&files, Device::Cpu).with_context(context)?;
        } else {
            let model = StoredModel::open(&files).with_context(context)?;
            model.check_tied_head().with_context(context)?;
            self.check_chat_template(job, &model)?;
            self.write_chat_settings(job, &files)?;
            let shapes = model.config.tensor_shapes();
            let sizes = shapes.iter().map(|(_, shape)| shape.iter().product::<usize>() as f64);
            job.record_metric("parameters", sizes.sum());
        }

        for source in job.sources {
            job.add_source("model", source);
        }
        load::write_precision(&job.output_folder("model")?, self.precision)
    }
}

impl ModelLoad {
    fn parse_date(&self) -> Result<Option<NaiveDate>> {
        Ok(self.date.as_deref().map(str::parse).transpose()?)
    }

    /// Fails if a template is asked for and is not usable. Notes the arguments that it never reads.
    fn check_chat_template(&self, job: &Job, model: &StoredModel) -> Result<()> {
        if self.chat_template.is_none() && self.chat_template_kwargs.is_empty() {
            return Ok(());
        }
        let file = self.chat_template.as_ref().unwrap_or(&self.source);
        let template = model.tokenizer.chat_template().with_context(|| format!("`{file}`"))?;
        for name in self.chat_template_kwargs.keys().filter(|name| !template.mentions(name)) {
            job.note(Omission::Unread(name.clone()).to_string());
        }
        Ok(())
    }

    /// Writes the chat settings, if the parameters change those that the model was exported with.
    fn write_chat_settings(&self, job: &Job, files: &ModelFiles) -> Result<()> {
        let exported = ChatSettings::read(files)?;
        let mut settings = exported.clone();
        settings.chat_template_kwargs.extend(self.chat_template_kwargs.clone());
        settings.date = self.parse_date()?.or(settings.date);
        if settings == exported { Ok(()) } else { settings.write(&job.output_folder("model")?) }
    }

    /// Finds an adapter's base model, from the parameter `base` or else from the adapter's config.
    fn find_base(
        &self,
        resolver: &SourceResolver,
        adapter: &ModelLocation,
    ) -> Result<ModelLocation> {
        if let Some(base) = &self.base {
            return ModelLocation::find(resolver, resolver.path("base", base), base, None);
        }
        let config = adapter.read_json(resolver, ADAPTER_CONFIG)?;
        let name = config["base_model_name_or_path"]
            .as_str()
            .context("the adapter does not name its base model; set `base`")?;
        let folder = resolver.path("source", name);
        ModelLocation::find(resolver, folder, name, config["revision"].as_str())
            .context("the adapter's base model was not found; set `base`")
    }
}

/// The folder, or the commit on the Hub, that holds the files of a model or an adapter.
enum ModelLocation {
    Folder(PathBuf),
    Hub(HubSnapshot),
}

impl ModelLocation {
    /// Returns `folder` if it exists, and otherwise looks `name` up on the Hub.
    fn find(
        resolver: &SourceResolver,
        folder: PathBuf,
        name: &str,
        revision: Option<&str>,
    ) -> Result<Self> {
        if folder.is_dir() {
            return Ok(Self::Folder(folder));
        }
        ensure!(HubRepo::is_valid_id(name), "`{name}` is neither a folder nor a hub id");
        let repo = HubRepo { is_dataset: false, id: name.to_owned() };
        Ok(Self::Hub(resolver.snapshot(&repo, revision.unwrap_or("main"))?))
    }

    fn has(&self, name: &str) -> bool {
        match self {
            Self::Folder(folder) => folder.join(name).is_file(),
            Self::Hub(snapshot) => snapshot.files.contains_key(name),
        }
    }

    fn source(&self, resolver: &SourceResolver, name: &str) -> Result<Source> {
        match self {
            Self::Folder(folder) => resolver.file(name.to_owned(), &folder.join(name)),
            Self::Hub(snapshot) => resolver.hub_file(name.to_owned(), snapshot, name),
        }
    }

    fn read_json(&self, resolver: &SourceResolver, name: &str) -> Result<Value> {
        files::read_json(&resolver.locate(&self.source(resolver, name)?)?)
    }

    /// Returns the name of the single safetensors file, or those of the shards that the index lists.
    fn weight_files(&self, resolver: &SourceResolver) -> Result<BTreeSet<String>> {
        if self.has(WEIGHTS) {
            return Ok([WEIGHTS.to_owned()].into());
        }
        ensure!(
            self.has(WEIGHT_INDEX),
            "the model has no {WEIGHTS}; weights in another format must be saved as safetensors first"
        );
        let index = self.read_json(resolver, WEIGHT_INDEX)?;
        let weight_map = index["weight_map"]
            .as_object()
            .with_context(|| format!("{WEIGHT_INDEX} has no `weight_map`"))?;
        let mut shards = BTreeSet::new();
        for entry in weight_map.values() {
            match entry.as_str() {
                Some(name) if files::is_base_weights(name) && !name.contains('/') => {
                    shards.insert(name.to_owned());
                }
                _ => {
                    bail!("{WEIGHT_INDEX} names {entry}, which is not a safetensors file beside it")
                }
            }
        }
        Ok(shards)
    }
}
