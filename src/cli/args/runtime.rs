//! The arguments that say where models run and which hosts may be contacted.

use super::pipeline::PipelineArgs;
use crate::engine::RunOptions;
use crate::model::Device;

/// The device and network arguments of the commands that run models.
#[derive(clap::Args)]
pub struct RuntimeArgs {
    /// The device that models run on: auto (a GPU if there is one), cpu, cuda:N, metal, or portable
    /// (the GPU's kernels, emulated on the CPU)
    #[arg(long, env = "TUNEGRAPH_DEVICE", default_value = "auto")]
    pub device: Device,
    /// Allow the pipeline to send rows to this host. OpenAI, Tavily and localhost are always
    /// allowed. May be repeated
    #[arg(long = "allow-host", value_name = "HOST")]
    allowed_hosts: Vec<String>,
    /// Do not download anything or contact any other machine
    #[arg(long)]
    pub offline: bool,
}

impl RuntimeArgs {
    /// Returns the pipeline's options with these arguments added.
    pub fn run_options(&self, pipeline: &PipelineArgs) -> RunOptions {
        RunOptions {
            device: self.device.to_string(),
            gpus: self.device.gpus().iter().map(Device::to_string).collect(),
            allowed_hosts: self.allowed_hosts.clone(),
            offline: self.offline,
            ..pipeline.run_options()
        }
    }
}
