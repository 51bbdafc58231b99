//! Compares tokenizers that put `▁` before a text with transformers, across the end of a prompt.

use serde_json::{Value, json};

use super::python;
use crate::model::tests::files_in;
use crate::model::text::prompt::{Chat, Prompt, TrainingExample};
use crate::model::text::tokenizer::Tokenizer;

const PAIRS: [(&str, &str); 5] = [
    ("a:\n", "b"),
    ("Answer:", " yes"),
    ("Answer:", "yes, é"),
    ("Say\n", "  the answer"),
    ("", "the answer"),
];

#[test]
#[ignore = "needs Python"]
fn a_completion_gets_the_ids_that_it_has_in_the_whole_text() {
    let mut variants = vec![];
    for file in ["normalizer", "metaspace"] {
        for model_type in ["llama", "mistral", "phi3"] {
            for settings in [
                json!({"tokenizer_class": "LlamaTokenizer", "legacy": true}),
                json!({"tokenizer_class": "LlamaTokenizerFast", "legacy": false}),
                json!({"tokenizer_class": "LlamaTokenizer", "add_prefix_space": false}),
                json!({"tokenizer_class": "PreTrainedTokenizerFast"}),
            ] {
                variants
                    .push(json!({"file": file, "model_type": model_type, "settings": settings}));
            }
        }
    }
    let turns = [("user", "Say a"), ("assistant", "a"), ("user", "Say no"), ("assistant", " no")];
    let messages = turns.map(|(role, content)| json!({"role": role, "content": content})).to_vec();
    let root = tempfile::tempdir().unwrap();
    let request =
        json!({"root": root.path(), "variants": variants, "pairs": PAIRS, "messages": messages});
    let theirs = python("sentence_piece.py", &request);

    for (index, variant) in variants.iter().enumerate() {
        let tokenizer =
            Tokenizer::load(&files_in(&[&root.path().join(index.to_string())])).unwrap();
        let encode_pair = |(prompt, completion): (&str, &str)| {
            let sequence =
                tokenizer.encode_reply(&Prompt::Plain(prompt.to_owned()), completion).unwrap();
            assert_eq!(tokenizer.decode_targets(&sequence).unwrap(), [completion], "{variant}");
            sequence.tokens
        };
        let pairs: Value = PAIRS.map(encode_pair).into_iter().collect();
        let example =
            TrainingExample::Chat { chat: Chat::new(messages.clone()), num_prompt_messages: 0 };
        let chat = tokenizer.encode_example(&example).unwrap().remove(0).tokens;
        assert_eq!(json!({"pairs": pairs, "chat": chat}), theirs[index], "{variant}");
    }
}
