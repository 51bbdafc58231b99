//! GGUF and bf16 exports, model cards, workbooks and TensorBoard's files.

use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::Content;
use serde_json::{Value, json};

use crate::common::*;

/// Has trained a model whose tokenizer llama.cpp knows.
fn trained(set: &str) -> Project {
    let project = crate::remote::project();
    let mut config = tiny::config("qwen2");
    for (name, size) in [("hidden_size", 64), ("intermediate_size", 96), ("num_attention_heads", 4)]
    {
        config[name] = size.into();
    }
    tiny::write(&project.path("model"), &config);
    let mut tokenizer: Value =
        serde_json::from_slice(&project.read("model/tokenizer.json")).unwrap();
    tokenizer["pre_tokenizer"] =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    project.write("model/tokenizer.json", tokenizer.to_string());
    project.run(&format!("sft {set}"));
    project
}

fn text(project: &Project, name: &str) -> String {
    String::from_utf8(project.read(name)).unwrap()
}

/// Returns the KL divergence that an export reports for its weights, and all that it says.
fn export(project: &Project, arguments: &str) -> (f64, String) {
    let said = finish(&mut project.command(&format!("export p.yaml sft {arguments}")), 0).1;
    (
        said.split("exported weights: KL ")
            .nth(1)
            .unwrap()
            .split(',')
            .next()
            .unwrap()
            .parse()
            .unwrap(),
        said,
    )
}

#[test]
fn a_gguf_file_comes_with_a_modelfile_a_card_and_its_distance_from_the_trained_model() {
    let set = "--set sft.epochs=30";
    let project = trained(set);
    let mut distances = vec![];
    for (flag, dtype) in [
        ("--quantize bf16", GgmlDType::BF16),
        ("", GgmlDType::Q8_0),
        ("--quantize q4_0", GgmlDType::Q4_0),
    ] {
        let (kl, said) = export(&project, &format!("--to out/m.gguf --overwrite {flag} {set}"));
        assert!(dtype == GgmlDType::Q4_0 || !said.contains("warning"), "{said}");
        distances.push(kl);
        let content =
            Content::read(&mut std::fs::File::open(project.path("out/m.gguf")).unwrap()).unwrap();
        assert_eq!(content.tensor_infos["blk.0.attn_q.weight"].ggml_dtype, dtype);
        assert_eq!(content.metadata["general.architecture"].to_string().unwrap(), "qwen2");
    }
    assert!(distances.is_sorted() && distances[2] > 0.0, "{distances:?}");
    assert_says(
        &text(&project, "out/Modelfile"),
        &["./m.gguf", "{{ .Prompt }}", "stop \"<eos>\"", "stop \"<end>\""],
    );
    let rows = blake3::hash(&project.read("data/r.jsonl")).to_string();
    assert_says(
        &text(&project, "out/README.md"),
        &[&rows, "op: train.sft", "epochs: 30", "loss:", "plain text", "## Rounding"],
    );
    assert_says(&export(&project, &format!("--to out/b.gguf {set}")).1, &["b.gguf.Modelfile"]);
    assert_eq!(project.files("out").len(), 6);
    assert_says(
        &project.fail(&format!("export p.yaml rows --to r.gguf {set}"), 2),
        &["only a model"],
    );
}

#[test]
fn rounding_that_erases_a_fine_tune_gets_a_warning() {
    let set = "--set sft.lr=1e-5";
    let project = trained(set);
    project.write("out/README.md", "mine");
    assert_says(
        &export(&project, &format!("--to out --merge --dtype bf16 {set}")).1,
        &["warning: rounding has erased"],
    );
    assert_says(&text(&project, "out/MODEL_CARD.md"), &["rounding has erased"]);
    let weights = candle_core::safetensors::load(
        project.path("out/model.safetensors"),
        &candle_core::Device::Cpu,
    )
    .unwrap();
    assert!(weights.values().all(|weight| weight.dtype() == candle_core::DType::BF16));
    assert_eq!(text(&project, "out/README.md"), "mine");
}

#[test]
fn what_llama_cpp_would_misread_is_refused_by_name() {
    let project = Project::with_model("");
    project.run("");
    assert_says(
        &project.fail("export p.yaml base --to out/m.gguf", 1),
        &["its tokenizer splits text"],
    );
    tiny::write(&project.path("model"), &tiny::config("llama"));
    let mut config = tiny::config("llama");
    config["model_type"] = "granite".into();
    project.write("model/config.json", config.to_string());
    project.run("");
    assert_says(
        &project.fail("export p.yaml base --to out/m.gguf", 1),
        &["its family is `granite`"],
    );
    assert!(project.files("out").is_empty());
}

#[test]
fn a_workbook_is_read_as_its_sheet_would_be_as_csv() {
    let project = Project::new("rows: {op: data.load, with: {source: r.xlsx}}");
    project.write("r.xlsx", include_bytes!("../fixtures/questions.xlsx"));
    assert_says(
        &project.run("").notes("rows"),
        &["not `Other`", "blank in 1 cell, first in row 6"],
    );
    assert_eq!(
        project.rows("rows"),
        [
            json!({"question": "Où, ou\nquoi?", "answer": "007", "score": 0.3, "day": "2024-02-29", "ok": true}),
            json!({"question": "Two?", "answer": "2", "score": null, "day": "2024-03-01T12:30:00", "ok": false}),
        ]
    );
    project.run("--set rows.sheet=Other");
    assert_eq!(project.rows("rows --set rows.sheet=Other"), [json!({"text": "x"})]);
    assert_says(
        &project.fail("run p.yaml --set rows.sheet=other", 1),
        &["no sheet `other`", "`Other`"],
    );
    project.write("r.xlsx", "question,answer\n");
    assert_says(&project.fail("run p.yaml", 1), &["r.xlsx", "not an .xlsx workbook"]);
}

#[test]
fn a_cached_stage_gets_its_curves_once() {
    let project = trained("");
    for _ in 0..2 {
        project.run("sft --tensorboard curves");
    }
    assert_eq!(project.files("curves/sft").len(), 1);
}

#[test]
#[ignore = "needs tensorboard"]
fn tensorboards_reader_gets_the_newest_curves() {
    let project = trained("");
    let script = "import json
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
print(json.dumps([[event.step, event.value] for event in EventAccumulator('curves/sft').Reload().Scalars('loss')]))";
    // The second run replaces the first one's curve, and the third is cached.
    for epochs in [200, 3, 200] {
        let set = format!("--set sft.epochs={epochs}");
        project.run(&format!("sft --tensorboard curves {set}"));
        let printed = finish(
            std::process::Command::new("python3")
                .args(["-c", script])
                .current_dir(project.path("")),
            0,
        )
        .0;
        let curve: Vec<(u64, f32)> = serde_json::from_str(&printed).unwrap();
        let log = project.rows(&format!("sft.log {set}"));
        assert_eq!(
            curve,
            Vec::from_iter(
                log.iter().map(|row| (
                    row["step"].as_u64().unwrap(),
                    row["loss"].as_f64().unwrap() as f32
                ))
            )
        );
    }
}

#[test]
#[ignore = "needs the hub, TUNEGRAPH_LLAMA_SERVER and TUNEGRAPH_LLAMA_CONVERTER"]
fn llama_cpp_reads_our_gguf_files_as_we_read_the_models() {
    let project = Project::new("");
    finish(
        python("llama_cpp_export.py")
            .arg(env!("CARGO_BIN_EXE_tunegraph"))
            .current_dir(project.path("")),
        0,
    );
}
