//! Runs a DistilBERT sentiment classifier, such as the one fine-tuned on SST-2.

use anyhow::{Context, Result, anyhow};
use candle_core::{DType, Device, IndexOp, Module, Tensor};
use candle_nn::{Linear, VarBuilder};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;

use super::distilbert::{Encoder, EncoderConfig};
use super::families::DISTILBERT;
use super::files::{CONFIG, ModelFiles, TOKENIZER, TOKENIZER_CONFIG, VOCABULARY};
use super::safetensors::SafetensorsReader;

/// A `DistilBertForSequenceClassification` that has a label for positive text. It always runs in
/// f32.
pub struct SentimentClassifier {
    tokenizer: tokenizers::Tokenizer,
    cls_token: u32,
    sep_token: u32,
    /// The longest input, counting `[CLS]` and `[SEP]`.
    max_tokens: usize,
    encoder: Encoder,
    pre_classifier: Linear,
    classifier: Linear,
    /// The index of the positive label among the logits.
    positive_label: usize,
    device: Device,
}

impl SentimentClassifier {
    /// Returns whether `files` hold a DistilBERT model, as opposed to a language model.
    pub fn is_in(files: &ModelFiles) -> Result<bool> {
        Ok(files.json(CONFIG)?["model_type"] == DISTILBERT)
    }

    pub fn load(files: &ModelFiles, device: super::Device) -> Result<Self> {
        let device = device.open_in_candle()?.unwrap_or(Device::Cpu);
        let json = files.json(CONFIG)?;
        let config = EncoderConfig::deserialize(&json).context(CONFIG)?;
        let id2label = json["id2label"].as_object().cloned().unwrap_or_default();
        let positive_label = find_positive_label(&id2label).context(
            "this DistilBERT is no sentiment classifier: `id2label` in its config.json has no `positive`",
        )?;
        let tensors = SafetensorsReader::open(files.base_weight_shards())?.read_all()?;
        let weights = VarBuilder::from_tensors(tensors.into_iter().collect(), DType::F32, &device);
        let tokenizer = load_tokenizer(files).map_err(|error| anyhow!("its tokenizer: {error}"))?;
        let token_id = |token| tokenizer.token_to_id(token).context("its tokenizer is not BERT's");
        Ok(Self {
            cls_token: token_id("[CLS]")?,
            sep_token: token_id("[SEP]")?,
            tokenizer,
            max_tokens: config.max_position_embeddings,
            encoder: Encoder::load(&weights.pp(DISTILBERT), &config)?,
            pre_classifier: candle_nn::linear(
                config.dim,
                config.dim,
                weights.pp("pre_classifier"),
            )?,
            classifier: candle_nn::linear(config.dim, id2label.len(), weights.pp("classifier"))?,
            positive_label,
            device,
        })
    }

    /// Returns the probability that `text` is positive.
    /// A text that is too long loses its start, because a verdict usually comes at the end.
    pub fn positive_probability(&self, text: &str) -> Result<f64> {
        let encoded = self.tokenizer.encode_fast(text, false).map_err(anyhow::Error::from_boxed)?;
        let excess = (encoded.len() + 2).saturating_sub(self.max_tokens).min(encoded.len());
        let ids = [&[self.cls_token], &encoded.get_ids()[excess..], &[self.sep_token]].concat();
        let cls_state = self.encoder.forward(&Tensor::new(ids, &self.device)?)?.i(..1)?;
        let logits = self.classifier.forward(&self.pre_classifier.forward(&cls_state)?.relu()?)?;
        let probabilities = candle_nn::ops::softmax(&logits, 1)?;
        Ok(probabilities.i((0, self.positive_label))?.to_scalar::<f32>()?.into())
    }
}

/// Returns the index of the first label whose name starts with `pos`, in upper or lower case.
fn find_positive_label(id2label: &Map<String, Value>) -> Option<usize> {
    id2label.iter().find_map(|(index, label)| {
        let is_positive = label.as_str()?.to_lowercase().starts_with("pos");
        index.parse().ok().filter(|&index| is_positive && index < id2label.len())
    })
}

/// Loads `tokenizer.json`, or else builds BERT's tokenizer from `vocab.txt`.
/// A recently saved model has only the former, and the SST-2 model only the latter.
fn load_tokenizer(files: &ModelFiles) -> tokenizers::Result<tokenizers::Tokenizer> {
    if let Some(path) = files.get(TOKENIZER) {
        let mut tokenizer = tokenizers::Tokenizer::from_file(path)?;
        tokenizer.with_padding(None).with_truncation(None)?;
        return Ok(tokenizer);
    }
    let word_piece = WordPiece::from_file(&files.require(VOCABULARY)?.to_string_lossy()).build()?;
    let lowercase = files.json(TOKENIZER_CONFIG)?["do_lower_case"] != false;
    let mut tokenizer = tokenizers::Tokenizer::new(word_piece);
    tokenizer.with_normalizer(Some(BertNormalizer::new(true, true, None, lowercase)))?;
    tokenizer.with_pre_tokenizer(Some(BertPreTokenizer));
    Ok(tokenizer)
}
