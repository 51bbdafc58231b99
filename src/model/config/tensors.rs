//! Derives the names and shapes of a model's weights from its description.

use super::{
    AttentionBlockConfig, DeltaNetConfig, KvSource, LM_HEAD, MixerConfig, ModelConfig, QkNorm,
    ResidualConfig,
};

/// The name and shape of a linear projection.
#[derive(Clone, Debug)]
pub struct ProjectionSpec {
    /// The projection's path in transformers, such as `model.layers.0.self_attn.q_proj`.
    pub name: String,
    pub out_features: usize,
    pub in_features: usize,
    pub has_bias: bool,
    /// The usual name and the width of each projection that this one fuses, in order of rows.
    /// It is empty unless the projection is fused.
    pub fused_parts: Vec<(&'static str, usize)>,
}

/// The projections that read a block's input, and the one that gives its output.
pub struct BlockProjections {
    pub inputs: Vec<ProjectionSpec>,
    pub output: ProjectionSpec,
}

/// The name and the length of a norm's weight.
pub struct NormSpec {
    pub name: String,
    pub size: usize,
    /// This is added to the stored weight.
    pub offset: f32,
}

/// The weights of a Gated DeltaNet block, apart from its projections.
pub struct DeltaNetTensors {
    pub conv: String,
    pub a_log: String,
    pub dt_bias: String,
    pub norm: NormSpec,
}

/// The weights that turn a token into the inputs of all layers.
pub struct PerLayerTensors {
    pub table: String,
    pub projection: ProjectionSpec,
    pub norm: NormSpec,
}

impl ResidualConfig {
    /// The arrangement of the block that mixes in a layer's own embedding.
    pub const PER_LAYER_INPUT: Self =
        Self { pre_norm: None, post_norm: Some("post_per_layer_input_norm"), scale: 1.0 };
}

impl ProjectionSpec {
    fn new(name: String, in_features: usize, out_features: usize, has_bias: bool) -> Self {
        Self { name, out_features, in_features, has_bias, fused_parts: vec![] }
    }
}

impl ModelConfig {
    pub fn embedding_name(&self) -> String {
        self.in_root("embed_tokens.weight")
    }

    pub fn final_norm(&self) -> NormSpec {
        self.norm(self.in_root("norm"), self.hidden_size)
    }

    /// Returns a norm of the residual stream, from its `name` within the layer.
    pub fn layer_norm(&self, layer: usize, name: &str) -> NormSpec {
        self.norm(self.in_layer(layer, name), self.hidden_size)
    }

    pub fn output_scale_name(&self, layer: usize) -> Option<String> {
        self.layers[layer].has_output_scale.then(|| self.in_layer(layer, "layer_scalar"))
    }

    /// Returns a layer's query norm and then its key norm, as far as it has them.
    pub fn qk_norms(&self, layer: usize) -> Vec<NormSpec> {
        let Some(attention) = self.layers[layer].attention() else { return vec![] };
        let sizes = match attention.qk_norm {
            None => return vec![],
            Some(QkNorm::EachHead) => [attention.heads.head_dim; 2],
            Some(QkNorm::AllHeads) => [attention.heads.q_size(), attention.heads.kv_size()],
        };
        let count = if self.layers[layer].cached_attention().is_some() { 2 } else { 1 };
        let norms = ["self_attn.q_norm", "self_attn.k_norm"].into_iter().zip(sizes).take(count);
        norms.map(|(name, size)| self.norm(self.in_layer(layer, name), size)).collect()
    }

    pub fn mixer_projections(&self, layer: usize) -> BlockProjections {
        match &self.layers[layer].mixer {
            MixerConfig::Attention(attention) => self.attention_projections(layer, attention),
            MixerConfig::DeltaNet(delta_net) => self.delta_net_projections(layer, delta_net),
        }
    }

    pub fn mlp_projections(&self, layer: usize) -> BlockProjections {
        let mlp = &self.layers[layer].mlp;
        let block = self.in_layer(layer, "mlp");
        let parts = [("gate_proj", mlp.intermediate_size), ("up_proj", mlp.intermediate_size)];
        let fused_name = mlp.is_fused.then_some("gate_up_proj");
        BlockProjections {
            inputs: self.input_projections(&block, &parts, fused_name, mlp.bias),
            output: self.output_projection(&block, "down_proj", mlp.intermediate_size, mlp.bias),
        }
    }

    pub fn delta_net_tensors(&self, layer: usize, config: &DeltaNetConfig) -> DeltaNetTensors {
        let name = |part: &str| self.in_layer(layer, &format!("linear_attn.{part}"));
        DeltaNetTensors {
            conv: name("conv1d.weight"),
            a_log: name("A_log"),
            dt_bias: name("dt_bias"),
            norm: NormSpec { offset: 0.0, ..self.norm(name("norm"), config.value_head_dim) },
        }
    }

    pub fn per_layer_tensors(&self) -> Option<PerLayerTensors> {
        let size = self.per_layer_input_size?;
        let name = self.in_root("per_layer_model_projection");
        Some(PerLayerTensors {
            table: self.in_root("embed_tokens_per_layer.weight"),
            projection: ProjectionSpec::new(
                name,
                self.hidden_size,
                self.layers.len() * size,
                false,
            ),
            norm: self.norm(self.in_root("per_layer_projection_norm"), size),
        })
    }

    /// Returns the gate of a layer's own embedding, and the projection back to the residual stream.
    pub fn per_layer_projections(&self, layer: usize) -> Option<[ProjectionSpec; 2]> {
        let size = self.per_layer_input_size?;
        let name = |name| self.in_layer(layer, name);
        Some([
            ProjectionSpec::new(name("per_layer_input_gate"), self.hidden_size, size, false),
            ProjectionSpec::new(name("per_layer_projection"), size, self.hidden_size, false),
        ])
    }

    /// Returns every projection but the LM head, in the order in which they run.
    pub fn all_projections(&self) -> impl Iterator<Item = ProjectionSpec> {
        let in_layers = (0..self.layers.len()).flat_map(|layer| {
            let blocks = [self.mixer_projections(layer), self.mlp_projections(layer)].into_iter();
            (blocks.flat_map(|block| block.inputs.into_iter().chain([block.output])))
                .chain(self.per_layer_projections(layer).into_iter().flatten())
        });
        self.per_layer_tensors().map(|tensors| tensors.projection).into_iter().chain(in_layers)
    }

    /// Returns the name and shape of every tensor that a checkpoint must hold.
    pub fn tensor_shapes(&self) -> Vec<(String, Vec<usize>)> {
        let embedding_shape = vec![self.vocab_size, self.hidden_size];
        let mut tensors = vec![(self.embedding_name(), embedding_shape.clone())];
        if !self.tie_word_embeddings {
            tensors.push((LM_HEAD.to_owned(), embedding_shape));
        }
        if let Some(PerLayerTensors { table, projection, .. }) = self.per_layer_tensors() {
            tensors.push((table, vec![self.vocab_size, projection.out_features]));
        }
        tensors.extend(self.all_norms().into_iter().map(|norm| (norm.name, vec![norm.size])));
        for projection in self.all_projections() {
            let ProjectionSpec { name, out_features, in_features, .. } = &projection;
            tensors.push((format!("{name}.weight"), vec![*out_features, *in_features]));
            if projection.has_bias {
                tensors.push((format!("{name}.bias"), vec![*out_features]));
            }
        }
        for (index, layer) in self.layers.iter().enumerate() {
            tensors.extend(self.output_scale_name(index).map(|name| (name, vec![1])));
            let Some(config) = layer.delta_net() else { continue };
            let DeltaNetTensors { conv, a_log, dt_bias, .. } =
                self.delta_net_tensors(index, &config);
            tensors.push((conv, vec![config.conv_size(), 1, config.conv_kernel_size]));
            tensors.extend([a_log, dt_bias].map(|name| (name, vec![config.num_value_heads])));
        }
        tensors
    }

    fn all_norms(&self) -> Vec<NormSpec> {
        let mut norms = vec![self.final_norm()];
        norms.extend(self.per_layer_tensors().map(|tensors| tensors.norm));
        for (index, layer) in self.layers.iter().enumerate() {
            let mixer = match &layer.mixer {
                MixerConfig::Attention(attention) => attention.residual,
                MixerConfig::DeltaNet(delta_net) => {
                    norms.push(self.delta_net_tensors(index, delta_net).norm);
                    delta_net.residual
                }
            };
            let per_layer = self.per_layer_input_size.map(|_| ResidualConfig::PER_LAYER_INPUT);
            for residual in [mixer, layer.mlp.residual].into_iter().chain(per_layer) {
                let names = residual.pre_norm.into_iter().chain(residual.post_norm);
                norms.extend(names.map(|name| self.layer_norm(index, name)));
            }
            norms.extend(self.qk_norms(index));
        }
        norms
    }

    fn attention_projections(
        &self,
        layer: usize,
        config: &AttentionBlockConfig,
    ) -> BlockProjections {
        let block = self.in_layer(layer, "self_attn");
        let (q_size, kv_size) = (config.heads.q_size(), config.heads.kv_size());
        let gate_size = if config.has_output_gate { q_size } else { 0 };
        let parts = [("q_proj", q_size + gate_size), ("k_proj", kv_size), ("v_proj", kv_size)];
        let parts = match config.kv_source {
            KvSource::Projections => &parts[..],
            KvSource::KeyProjection => &parts[..2],
            KvSource::Layer(_) => &parts[..1],
        };
        let fused_name = config.is_fused.then_some("qkv_proj");
        BlockProjections {
            inputs: self.input_projections(&block, parts, fused_name, config.qkv_bias),
            output: self.output_projection(&block, "o_proj", q_size, config.output_bias),
        }
    }

    fn delta_net_projections(&self, layer: usize, config: &DeltaNetConfig) -> BlockProjections {
        let block = self.in_layer(layer, "linear_attn");
        let parts = [
            ("in_proj_qkv", config.conv_size()),
            ("in_proj_z", config.value_size()),
            ("in_proj_b", config.num_value_heads),
            ("in_proj_a", config.num_value_heads),
        ];
        BlockProjections {
            inputs: self.input_projections(&block, &parts, None, false),
            output: self.output_projection(&block, "out_proj", config.value_size(), false),
        }
    }

    fn in_root(&self, name: &str) -> String {
        format!("{}.{name}", self.root_module)
    }

    fn in_layer(&self, layer: usize, name: &str) -> String {
        self.in_root(&format!("layers.{layer}.{name}"))
    }

    fn norm(&self, module: String, size: usize) -> NormSpec {
        NormSpec { name: module + ".weight", size, offset: self.norm_weight_offset }
    }

    /// Returns one projection for each of `parts`, or a single one if there is a `fused_name`.
    fn input_projections(
        &self,
        block: &str,
        parts: &[(&'static str, usize)],
        fused_name: Option<&str>,
        has_bias: bool,
    ) -> Vec<ProjectionSpec> {
        let projection = |name: &str, width| {
            ProjectionSpec::new(format!("{block}.{name}"), self.hidden_size, width, has_bias)
        };
        match fused_name {
            Some(name) => {
                let width = parts.iter().map(|(_, width)| width).sum();
                vec![ProjectionSpec { fused_parts: parts.to_vec(), ..projection(name, width) }]
            }
            None => parts.iter().map(|&(name, width)| projection(name, width)).collect(),
        }
    }

    fn output_projection(
        &self,
        block: &str,
        name: &str,
        in_features: usize,
        has_bias: bool,
    ) -> ProjectionSpec {
        ProjectionSpec::new(format!("{block}.{name}"), in_features, self.hidden_size, has_bias)
    }
}
