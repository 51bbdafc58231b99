//! Runs Gated DeltaNet's recurrence on the CPU's kernels.
//!
//! In candle's operations it would take several launches for each token.

use anyhow::Result;
use candle_core::Device;

use crate::model::backend::Backend;
use crate::model::backend::candle::DeviceMatrix;
use crate::model::backend::cpu::CpuBackend;
use crate::model::backend::recurrent::{DeltaRuleGrads, DeltaRuleInputs, RecurrentCache};
use crate::model::batch::TokenBatch;
use crate::model::config::DeltaNetConfig;

type HostMatrix = <CpuBackend as Backend>::Matrix;

pub struct RecurrentCacheOnHost {
    cache: Box<dyn RecurrentCache<HostMatrix>>,
    device: Device,
}

impl RecurrentCacheOnHost {
    pub fn new(config: DeltaNetConfig, device: Device) -> Self {
        Self { cache: CpuBackend::fastest().new_recurrent_cache(config), device }
    }

    fn upload(&self, matrix: HostMatrix) -> Result<DeviceMatrix> {
        Ok(CpuBackend::fastest().to_tensor(&matrix)?.to_device(&self.device)?.into())
    }
}

fn download(tensor: &DeviceMatrix) -> Result<HostMatrix> {
    CpuBackend::fastest().to_matrix(tensor)
}

fn with_inputs_on_host<T>(
    DeltaRuleInputs { qkv: [q, k, v], a, b, a_log, dt_bias }: DeltaRuleInputs<DeviceMatrix>,
    run: impl FnOnce(DeltaRuleInputs<HostMatrix>) -> Result<T>,
) -> Result<T> {
    run(DeltaRuleInputs {
        qkv: &[download(q)?, download(k)?, download(v)?],
        a: &download(a)?,
        b: &download(b)?,
        a_log: &download(a_log)?,
        dt_bias: &download(dt_bias)?,
    })
}

impl RecurrentCache<DeviceMatrix> for RecurrentCacheOnHost {
    fn prepare(&mut self, batch: &TokenBatch) -> Result<()> {
        self.cache.prepare(batch)
    }

    fn free_slot(&mut self, slot: usize) {
        self.cache.free_slot(slot);
    }

    fn clear_layer(&mut self, layer: usize) {
        self.cache.clear_layer(layer);
    }

    fn convolve(
        &mut self,
        batch: &TokenBatch,
        layer: usize,
        x: &DeviceMatrix,
        weight: &DeviceMatrix,
    ) -> Result<DeviceMatrix> {
        let y = self.cache.convolve(batch, layer, &download(x)?, &download(weight)?)?;
        self.upload(y)
    }

    fn convolve_backward(
        &mut self,
        x: &DeviceMatrix,
        weight: &DeviceMatrix,
        dy: DeviceMatrix,
    ) -> Result<[DeviceMatrix; 2]> {
        let [d_sum, dx] =
            self.cache.convolve_backward(&download(x)?, &download(weight)?, download(&dy)?)?;
        Ok([self.upload(d_sum)?, self.upload(dx)?])
    }

    fn delta_rule(
        &mut self,
        batch: &TokenBatch,
        layer: usize,
        inputs: DeltaRuleInputs<DeviceMatrix>,
    ) -> Result<DeviceMatrix> {
        let y = with_inputs_on_host(inputs, |inputs| self.cache.delta_rule(batch, layer, inputs))?;
        self.upload(y)
    }

    fn delta_rule_backward(
        &mut self,
        batch: &TokenBatch,
        inputs: DeltaRuleInputs<DeviceMatrix>,
        dy: &DeviceMatrix,
    ) -> Result<DeltaRuleGrads<DeviceMatrix>> {
        let DeltaRuleGrads { qkv: [q, k, v], a, b, a_log } =
            with_inputs_on_host(inputs, |inputs| {
                self.cache.delta_rule_backward(batch, inputs, &download(dy)?)
            })?;
        Ok(DeltaRuleGrads {
            qkv: [self.upload(q)?, self.upload(k)?, self.upload(v)?],
            a: self.upload(a)?,
            b: self.upload(b)?,
            a_log: self.upload(a_log)?,
        })
    }
}
