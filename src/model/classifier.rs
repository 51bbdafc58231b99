//! A DistilBERT sentiment classifier, such as the one fine-tuned on SST-2. It runs in f32.

use anyhow::{Context, Result, anyhow};
use candle_core::{DType, Device, IndexOp, Module, Tensor};
use candle_nn::{Linear, VarBuilder};
use candle_transformers::models::distilbert::{Config, DistilBertModel};
use serde::Deserialize;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;

use super::files::{self, CONFIG, ModelFiles, TOKENIZER, TOKENIZER_CONFIG, VOCABULARY};
use super::safetensors::SafetensorsReader;

pub const FAMILY: &str = "distilbert";

pub struct SentimentClassifier {
    tokenizer: tokenizers::Tokenizer,
    /// `[CLS]` and `[SEP]`.
    brackets: [u32; 2],
    most_tokens: usize,
    encoder: DistilBertModel,
    head: [Linear; 2],
    positive: usize,
    device: Device,
}

impl SentimentClassifier {
    pub fn is_in(files: &ModelFiles) -> Result<bool> {
        Ok(files.json(CONFIG)?["model_type"] == FAMILY)
    }

    pub fn load(files: &ModelFiles, device: super::Device) -> Result<Self> {
        let device = device.candle()?.unwrap_or(Device::Cpu);
        let json = files.json(CONFIG)?;
        let config = Config::deserialize(&json).context(CONFIG)?;
        let labels = json["id2label"].as_object().cloned().unwrap_or_default();
        let positive = labels.iter().find_map(|(index, label)| {
            let is_positive = label.as_str()?.to_lowercase().starts_with("pos");
            index.parse().ok().filter(|&index| is_positive && index < labels.len())
        });
        let positive = positive.context(
            "this DistilBERT is no sentiment classifier: `id2label` in its config.json has no `positive`",
        )?;
        let shards = files.0.iter().filter(|(name, _)| files::is_base_weights(name));
        let stored = SafetensorsReader::open(shards.map(|(_, path)| path.as_path()))?;
        let weights =
            VarBuilder::from_tensors(stored.read_all()?.into_iter().collect(), DType::F32, &device);
        let tokenizer = tokenizer(files).map_err(|error| anyhow!("its tokenizer: {error}"))?;
        let id = |token| tokenizer.token_to_id(token).context("its tokenizer is not BERT's");
        Ok(Self {
            brackets: [id("[CLS]")?, id("[SEP]")?],
            tokenizer,
            most_tokens: json["max_position_embeddings"].as_u64().unwrap_or(512) as usize,
            encoder: DistilBertModel::load(weights.pp(FAMILY), &config)?,
            head: [
                candle_nn::linear(config.dim, config.dim, weights.pp("pre_classifier"))?,
                candle_nn::linear(config.dim, labels.len(), weights.pp("classifier"))?,
            ],
            positive,
            device,
        })
    }

    /// The probability that `text` is positive. Of a long text the end is read, where a verdict stands.
    pub fn positive_probability(&self, text: &str) -> Result<f64> {
        let encoded = self.tokenizer.encode_fast(text, false).map_err(anyhow::Error::from_boxed)?;
        let skipped = (encoded.len() + 2).saturating_sub(self.most_tokens).min(encoded.len());
        let ids =
            [&self.brackets[..1], &encoded.get_ids()[skipped..], &self.brackets[1..]].concat();
        let nothing_hidden = Tensor::zeros((1, 1), DType::U8, &self.device)?;
        let ids = Tensor::new(ids, &self.device)?.unsqueeze(0)?;
        let first = self.encoder.forward(&ids, &nothing_hidden)?.i((.., 0))?;
        let logits = self.head[1].forward(&self.head[0].forward(&first)?.relu()?)?;
        Ok(candle_nn::ops::softmax(&logits, 1)?.i((0, self.positive))?.to_scalar::<f32>()?.into())
    }
}

/// The SST-2 model has only a `vocab.txt`, and one that was saved lately only a `tokenizer.json`.
fn tokenizer(files: &ModelFiles) -> tokenizers::Result<tokenizers::Tokenizer> {
    if let Some(path) = files.get(TOKENIZER) {
        let mut tokenizer = tokenizers::Tokenizer::from_file(path)?;
        tokenizer.with_padding(None).with_truncation(None)?;
        return Ok(tokenizer);
    }
    let pieces = WordPiece::from_file(&files.require(VOCABULARY)?.to_string_lossy()).build()?;
    let lowercase = files.json(TOKENIZER_CONFIG)?["do_lower_case"] != false;
    let mut tokenizer = tokenizers::Tokenizer::new(pieces);
    tokenizer.with_normalizer(Some(BertNormalizer::new(true, true, None, lowercase)))?;
    tokenizer.with_pre_tokenizer(Some(BertPreTokenizer));
    Ok(tokenizer)
}
