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
use crate::services::hub::{Repo, Snapshot};

/// A Llama, Qwen2 or Qwen3 model in safetensors, or a PEFT adapter with its base. Its files stay where they are.
///
/// It also loads a DistilBERT sentiment classifier, for a gate.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Load {
    /// A hub id or a folder.
    #[schemars(extend("x-execution-only" = true))]
    source: String,
    /// A branch, tag or commit on the hub. Unset, it is `main`.
    #[serde(default)]
    #[schemars(extend("x-execution-only" = true))]
    revision: Option<String>,
    /// For an adapter: its base model's hub id or folder. Unset, the adapter's config says.
    #[serde(default)]
    #[schemars(extend("x-execution-only" = true))]
    base: Option<String>,
    /// How frozen weights are held. Sums, and whatever is trained, are f32 either way.
    #[serde(default)]
    precision: Precision,
}

enum Place {
    Folder(PathBuf),
    Hub(Snapshot),
}

impl Place {
    fn new(
        finder: &SourceResolver,
        folder: PathBuf,
        name: &str,
        revision: Option<&str>,
    ) -> Result<Self> {
        if folder.is_dir() {
            return Ok(Self::Folder(folder));
        }
        ensure!(Repo::is_id(name), "`{name}` is neither a folder nor a hub id");
        Ok(Self::Hub(finder.snapshot(
            &Repo { is_dataset: false, id: name.to_owned() },
            revision.unwrap_or("main"),
        )?))
    }

    fn has(&self, name: &str) -> bool {
        match self {
            Self::Folder(folder) => folder.join(name).is_file(),
            Self::Hub(snapshot) => snapshot.files.contains_key(name),
        }
    }

    fn source(&self, finder: &SourceResolver, name: &str) -> Result<Source> {
        match self {
            Self::Folder(folder) => finder.file(name.to_owned(), &folder.join(name)),
            Self::Hub(snapshot) => finder.hub_file(name.to_owned(), snapshot, name),
        }
    }

    fn json(&self, finder: &SourceResolver, name: &str) -> Result<Value> {
        files::read_json(&finder.locate(&self.source(finder, name)?)?)
    }

    fn weights(&self, finder: &SourceResolver) -> Result<BTreeSet<String>> {
        if self.has(WEIGHTS) {
            return Ok([WEIGHTS.to_owned()].into());
        }
        ensure!(
            self.has(WEIGHT_INDEX),
            "the model has no {WEIGHTS}; weights in another format must be saved as safetensors first"
        );
        let index = self.json(finder, WEIGHT_INDEX)?;
        let shards = index["weight_map"]
            .as_object()
            .with_context(|| format!("{WEIGHT_INDEX} has no `weight_map`"))?
            .values();
        let shard = |name: &Value| {
            name.as_str()
                .filter(|name| files::is_base_weights(name) && !name.contains('/'))
                .map(str::to_owned)
        };
        shards
            .map(|name| {
                shard(name).with_context(|| {
                    format!(
                        "{WEIGHT_INDEX} names {name}, which is not a safetensors file beside it"
                    )
                })
            })
            .collect()
    }
}

impl Load {
    fn base_of(&self, finder: &SourceResolver, adapter: &Place) -> Result<Place> {
        if let Some(base) = &self.base {
            return Place::new(finder, finder.path("base", base), base, None);
        }
        let config = adapter.json(finder, ADAPTER_CONFIG)?;
        let name = config["base_model_name_or_path"]
            .as_str()
            .context("the adapter does not name its base model; set `base`")?;
        let base =
            Place::new(finder, finder.path("source", name), name, config["revision"].as_str());
        base.context("the adapter's base model was not found; set `base`")
    }
}

impl Operator for Load {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("model.load", [], [MODEL.output("model")])
    }

    fn check(&self, checker: &mut ParamChecker) {
        let folder = checker.path("source", &self.source);
        if checker.needs_files
            && !folder.is_dir()
            && (folder.exists() || !Repo::is_id(&self.source))
        {
            checker.fail(
                "source",
                format!("{} is not a folder", folder.display()),
                "name the folder that holds config.json, or a hub id such \
                 as HuggingFaceTB/SmolLM2-135M",
            );
        }
    }

    fn sources(&self, finder: &SourceResolver) -> Result<Vec<Source>> {
        let own = Place::new(
            finder,
            finder.path("source", &self.source),
            &self.source,
            self.revision.as_deref(),
        )?;
        let is_adapter = own.has(ADAPTER_CONFIG);
        let is_whole = own.has(CONFIG) && (own.has(WEIGHTS) || own.has(WEIGHT_INDEX));
        let other = (is_adapter && (!is_whole || self.base.is_some()))
            .then(|| self.base_of(finder, &own))
            .transpose()?;
        let base = other.as_ref().unwrap_or(&own);
        ensure!(base.has(CONFIG), "`{}` has no {CONFIG}, so it is not a model", self.source);
        let text = if own.has(TOKENIZER) { &own } else { base };

        let weights = base.weights(finder)?;
        let mut wanted = vec![(base, CONFIG)];
        wanted.extend(TEXT_FILES.into_iter().filter_map(|name| {
            Some(([text, base].into_iter().find(|place| place.has(name))?, name))
        }));
        if !base.has(TOKENIZER) && base.has(VOCABULARY) {
            wanted.push((base, VOCABULARY));
        }
        wanted.extend(weights.iter().map(|name| (base, name.as_str())));
        wanted.extend(
            [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
                .into_iter()
                .filter(|_| is_adapter)
                .map(|name| (&own, name)),
        );
        wanted.into_iter().map(|(place, name)| place.source(finder, name)).collect()
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let files = job.sources.iter().map(|source| Ok((source.name.clone(), job.locate(source)?)));
        let files = ModelFiles(files.collect::<Result<_>>()?);
        let failed = || format!("could not load `{}`", self.source);
        if SentimentClassifier::is_in(&files).with_context(failed)? {
            SentimentClassifier::load(&files, Device::Cpu).with_context(failed)?;
        } else {
            let tensors = StoredModel::open(&files).with_context(failed)?.config.tensor_shapes();
            let sizes = tensors.iter().map(|(_, shape)| shape.iter().product::<usize>() as f64);
            job.metric("parameters", sizes.sum());
        }
        job.sources.iter().for_each(|source| job.add_source("model", source));
        load::write_precision(&job.folder("model")?, self.precision)
    }
}
