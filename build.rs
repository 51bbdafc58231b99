//! Builds the GPU's kernels: always for the host, where they are emulated, and with the `cuda`
//! feature also as PTX. It lists their signatures too, against which every launch is checked.

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const KERNELS: &str = "src/model/backend/candle/cuda";

/// Each C type that a kernel's parameter may have, with its `ParameterKind`. The first that a
/// parameter starts with is taken, so `int *` must come before `int`.
const KINDS: [(&str, &str); 7] = [
    ("Matrix ", "Matrix"),
    ("const int *", "Indices"),
    ("int *", "Indices"),
    ("const unsigned char *", "Bytes"),
    ("int ", "Int"),
    ("float ", "Float"),
    ("uint64 ", "Uint64"),
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={KERNELS}");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let (mut signatures, mut calls) = (String::new(), String::new());
    for (index, declaration) in declarations()?.iter().enumerate() {
        let (name, parameters) = declaration.split_once('(').ok_or("a kernel has no parameters")?;
        let (mut kinds, mut arguments) = (String::new(), vec![]);
        for (position, parameter) in parameters.split(',').map(str::trim).enumerate() {
            let known = KINDS.iter().find(|(c_type, _)| parameter.starts_with(c_type));
            let (c_type, kind) =
                known.ok_or(format!("`{parameter}` of `{name}` has an unknown type"))?;
            write!(kinds, "({:?}, ParameterKind::{kind}), ", &parameter[c_type.len()..])?;
            arguments.push(format!("*({c_type}*)arguments[{position}]"));
        }
        writeln!(signatures, "Signature {{ name: {name:?}, parameters: &[{kinds}] }},")?;
        writeln!(calls, "case {index}: {name}({}); break;", arguments.join(", "))?;
    }
    fs::write(out.join("signatures.rs"), format!("&[\n{signatures}]"))?;
    let entry = "void tunegraph_run_thread(Thread *thread) {\nvoid **arguments = (current = thread)->arguments;";
    fs::write(
        out.join("host.c"),
        format!("#include \"all.cu\"\n{entry}\nswitch (thread->kernel) {{\n{calls}}}\n}}\n"),
    )?;

    cc::Build::new()
        .file(out.join("host.c"))
        .include(KERNELS)
        .opt_level(2)
        .flag_if_supported("-fno-strict-aliasing")
        .try_compile("emulated_kernels")?;
    if env::var_os("CARGO_FEATURE_CUDA").is_some() {
        compile_ptx(&out.join("kernels.ptx"))?;
    }
    Ok(())
}

/// Returns each kernel's declaration, from its name to its last parameter.
fn declarations() -> Result<Vec<String>, Box<dyn Error>> {
    let mut declarations = vec![];
    for entry in fs::read_dir(KERNELS)? {
        let source = fs::read_to_string(entry?.path())?;
        let kernels = source.split("\nKERNEL ").skip(1);
        declarations
            .extend(kernels.filter_map(|kernel| Some(kernel.split_once(')')?.0.to_owned())));
    }
    declarations.sort();
    Ok(declarations)
}

/// The PTX is for nvcc's default architecture, which is an old one. The driver compiles it for the card.
fn compile_ptx(ptx: &Path) -> Result<(), Box<dyn Error>> {
    let mut nvcc = Command::new("nvcc");
    nvcc.arg("--ptx").arg(Path::new(KERNELS).join("all.cu")).arg("-o").arg(ptx);
    let status = nvcc
        .status()
        .map_err(|error| format!("could not run nvcc: {error}; put it on the PATH"))?;
    if status.success() { Ok(()) } else { Err("nvcc could not compile the kernels".into()) }
}
