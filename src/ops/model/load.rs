//! `model.load` finds a model's files in a folder or on the Hugging Face Hub, and checks them.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::engine::{Source, SourceResolver};
use crate::inference::load;
use crate::model::classifier::SentimentClassifier;
use crate::model::files::{
    self, ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, ModelFiles, TEXT_FILES, TOKENIZER, VOCABULARY,
    WEIGHT_INDEX, WEIGHTS,
};
use crate::model::{Device, Precision, StoredModel};
use crate::ops::prelude::*;
use crate::services::hub::{HubRepo, HubSnapshot};

/// Loads a Llama, Qwen2 or Qwen3 model from safetensors, or a PEFT adapter with its base model.
///
/// The files are not copied. It also loads a DistilBERT sentiment classifier, for use in a gate.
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
    /// The dtype of frozen weights. Accumulation and trained weights always use f32.
    #[serde(default)]
    precision: Precision,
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
            if let Some(location) = [tokenizer, base].into_iter().find(|at| at.has(name)) {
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
            let shapes = StoredModel::open(&files).with_context(context)?.config.tensor_shapes();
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
