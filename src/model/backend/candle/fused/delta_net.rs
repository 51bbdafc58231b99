//! Gated DeltaNet's states on the device, and the launches of its convolution and its delta rule.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};

use super::FusedKernels;
use super::launch::{Grid, WARP, launch};
use super::recurrent_layout::RecurrentLayout;
use crate::model::backend::candle::DeviceMatrix;
use crate::model::backend::candle::kv_cache::with_room;
use crate::model::backend::candle::ops::MatrixOps;
use crate::model::backend::recurrent::{DeltaRuleGrads, DeltaRuleInputs, RecurrentCache};
use crate::model::batch::TokenBatch;
use crate::model::config::DeltaNetConfig;

const WARPS_PER_BLOCK: usize = 4;

pub struct FusedRecurrentCache {
    kernels: FusedKernels,
    config: DeltaNetConfig,
    layout: Option<RecurrentLayout>,
    /// By layer, each slot's last inputs of the convolution: `[slots * (K - 1), conv_size]`.
    kept_inputs: BTreeMap<usize, Tensor>,
    /// By layer, each slot's state: `[slots, state_size]`.
    states: BTreeMap<usize, Tensor>,
}

/// Returns `warps` warps for each of `segments`.
fn warp_grid(segments: &Tensor, warps: usize) -> Grid {
    Grid::for_work([segments.dims()[0], warps.div_ceil(WARPS_PER_BLOCK)], WARPS_PER_BLOCK * WARP)
}

impl FusedRecurrentCache {
    pub fn new(kernels: FusedKernels, config: DeltaNetConfig) -> Self {
        Self {
            kernels,
            config,
            layout: None,
            kept_inputs: BTreeMap::new(),
            states: BTreeMap::new(),
        }
    }

    fn layout(&self) -> Result<&RecurrentLayout> {
        self.layout.as_ref().context("no batch was prepared")
    }

    /// Returns each token's `exp(log_decay)` and `sigmoid(b)`.
    fn gates(&self, inputs: DeltaRuleInputs<DeviceMatrix>) -> Result<[Tensor; 2]> {
        let DeltaRuleInputs { a, b, a_log, dt_bias, .. } = inputs;
        let (kernels, shape) = (&self.kernels, a.dims2()?);
        let (decays, betas) =
            (kernels.empty(shape, DType::F32)?, kernels.empty(shape, DType::F32)?);
        launch!(
            kernels,
            Grid::elementwise(shape),
            delta_gates(&decays, &betas, a, b, a_log, dt_bias)
        )?;
        Ok([decays, betas])
    }

    /// Runs every segment forwards. `outputs` are `y`, the errors and the chunks' first states.
    fn run_forwards(
        &self,
        [q, k, v]: &[DeviceMatrix; 3],
        [decays, betas]: &[Tensor; 2],
        states: &Tensor,
        outputs: [Option<&Tensor>; 3],
    ) -> Result<()> {
        let [y, errors, chunk_states] = outputs;
        let DeltaNetConfig { key_head_dim: key_dim, value_head_dim: value_dim, .. } = self.config;
        let groups = self.config.num_groups();
        for wave in &self.layout()?.waves {
            let grid = warp_grid(wave, self.config.value_size());
            launch!(
                self.kernels,
                grid,
                delta_rule(
                    y,
                    errors,
                    chunk_states,
                    states,
                    q,
                    k,
                    v,
                    decays,
                    betas,
                    wave,
                    key_dim,
                    value_dim,
                    groups
                )
            )?;
        }
        Ok(())
    }
}

impl RecurrentCache<DeviceMatrix> for FusedRecurrentCache {
    fn prepare(&mut self, batch: &TokenBatch) -> Result<()> {
        self.layout =
            Some(RecurrentLayout::new(batch, self.config.conv_kernel_size, &self.kernels.device)?);
        Ok(())
    }

    /// A slot's rows stay in the pools, for the next slot of that number.
    fn free_slot(&mut self, _: usize) {}

    fn clear_layer(&mut self, layer: usize) {
        self.kept_inputs.remove(&layer);
        self.states.remove(&layer);
    }

    fn convolve(
        &mut self,
        _: &TokenBatch,
        layer: usize,
        x: &DeviceMatrix,
        weight: &DeviceMatrix,
    ) -> Result<DeviceMatrix> {
        let earlier = self.kept_inputs.remove(&layer);
        let (kernels, kernel_size) = (&self.kernels, self.config.conv_kernel_size);
        let RecurrentLayout { num_slots, conv_inputs, waves, .. } = self.layout()?;
        let kept =
            with_room(kernels, earlier, (num_slots * (kernel_size - 1), x.dim(1)?), DType::F32)?;
        let y = kernels.empty_like(x)?;
        launch!(
            kernels,
            Grid::elementwise(x.dims2()?),
            convolve(&y, x, &kept, weight, conv_inputs, None)
        )?;
        for wave in waves.iter().rev() {
            let grid = Grid::elementwise((wave.dim(0)?, x.dim(1)?));
            launch!(kernels, grid, keep_conv_inputs(&kept, x, conv_inputs, wave, kernel_size))?;
        }
        self.kept_inputs.insert(layer, kept);
        Ok(y.into())
    }

    fn convolve_backward(
        &mut self,
        x: &DeviceMatrix,
        weight: &DeviceMatrix,
        dy: DeviceMatrix,
    ) -> Result<[DeviceMatrix; 2]> {
        let (kernels, layout, grid) =
            (&self.kernels, self.layout()?, Grid::elementwise(x.dims2()?));
        let (d_sum, dx) = (kernels.empty_like(&dy)?, kernels.empty_like(&dy)?);
        launch!(kernels, grid, convolve(&d_sum, x, None, weight, &layout.conv_inputs, &dy))?;
        // Each row is its own last input, so the inverse has every row, in order.
        let readers = layout.conv_rows.inverse()?;
        launch!(
            kernels,
            grid,
            conv_input_grads(&dx, &d_sum, weight, &readers.starts, &readers.sources)
        )?;
        Ok([d_sum, dx].map(Arc::new))
    }

    fn delta_rule(
        &mut self,
        _: &TokenBatch,
        layer: usize,
        inputs: DeltaRuleInputs<DeviceMatrix>,
    ) -> Result<DeviceMatrix> {
        let shape = (self.layout()?.num_slots, self.config.state_size());
        let states = with_room(&self.kernels, self.states.remove(&layer), shape, DType::F32)?;
        let y = self.kernels.empty_like(&inputs.qkv[2])?;
        self.run_forwards(inputs.qkv, &self.gates(inputs)?, &states, [Some(&y), None, None])?;
        self.states.insert(layer, states);
        Ok(y.into())
    }

    fn delta_rule_backward(
        &mut self,
        _: &TokenBatch,
        inputs: DeltaRuleInputs<DeviceMatrix>,
        dy: &DeviceMatrix,
    ) -> Result<DeltaRuleGrads<DeviceMatrix>> {
        let (kernels, config, tokens) = (&self.kernels, &self.config, dy.dim(0)?);
        let RecurrentLayout { num_slots, num_chunks, segments, waves, children, .. } =
            self.layout()?;
        let DeltaRuleInputs { qkv: [q, k, _], a, a_log, dt_bias, .. } = inputs;
        let (key_dim, value_dim, groups) =
            (config.key_head_dim, config.value_head_dim, config.num_groups());
        let by_token = |columns| kernels.empty((tokens, columns), DType::F32);

        let gates = self.gates(inputs)?;
        let states = kernels.empty((*num_slots, config.state_size()), DType::F32)?;
        let chunk_states = kernels.empty((*num_chunks, config.state_size()), DType::F32)?;
        let errors = by_token(config.value_size())?;
        self.run_forwards(inputs.qkv, &gates, &states, [None, Some(&errors), Some(&chunk_states)])?;

        // The slots' last states are not needed again, so their memory takes the gradients.
        let ([decays, betas], d_states, d_updates) =
            (&gates, states, by_token(config.value_size())?);
        for wave in waves.iter().rev() {
            let grid = warp_grid(wave, config.value_size());
            launch!(
                kernels,
                grid,
                delta_update_grads(
                    &d_updates, &d_states, q, k, dy, decays, betas, wave, children, key_dim,
                    value_dim, groups
                )
            )?;
        }
        let width = config.num_value_heads * key_dim;
        let (dq_by_head, dk_by_head, d_log_decays) =
            (by_token(width)?, by_token(width)?, by_token(width)?);
        launch!(
            kernels,
            warp_grid(segments, width),
            delta_key_grads(
                &dq_by_head,
                &dk_by_head,
                &d_log_decays,
                q,
                k,
                dy,
                decays,
                betas,
                &errors,
                &d_updates,
                &chunk_states,
                &d_states,
                segments,
                children,
                key_dim,
                value_dim,
                groups,
            )
        )?;

        let grad_of = |x: &Tensor| kernels.empty(x.dims2()?, dy.dtype()).map(Arc::new);
        let grads = DeltaRuleGrads {
            qkv: [grad_of(q)?, grad_of(k)?, grad_of(dy)?],
            a: grad_of(a)?,
            b: grad_of(a)?,
            a_log: by_token(config.num_value_heads)?.into(),
        };
        let [dq, dk, dv] = &grads.qkv;
        launch!(
            kernels,
            Grid::for_work([tokens, config.num_key_heads], WARP),
            delta_input_grads(
                dq,
                dk,
                dv,
                &grads.a,
                &grads.b,
                &grads.a_log,
                &dq_by_head,
                &dk_by_head,
                &d_log_decays,
                &d_updates,
                &errors,
                betas,
                a,
                a_log,
                dt_bias,
                key_dim,
                value_dim,
                groups,
            )
        )?;
        Ok(grads)
    }
}
