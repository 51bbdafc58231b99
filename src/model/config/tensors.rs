//! Derives the names and shapes of a model's weights from its description.

use super::{ModelConfig, QkNorm, ResidualConfig};

pub const LM_HEAD: &str = "lm_head.weight";

/// The `root_module` of a text model that is part of a multimodal one.
pub const NESTED_TEXT_MODEL: &str = "model.language_model";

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
}

/// Returns the name that transformers now gives to a tensor of a multimodal checkpoint or adapter.
/// Any other name is returned as it is.
pub fn current_tensor_name(stored: &str) -> String {
    stored.replacen("language_model.model.", "model.language_model.", 1).replacen(
        "language_model.lm_head.",
        "lm_head.",
        1,
    )
}

impl ModelConfig {
    pub fn embedding_name(&self) -> String {
        format!("{}.embed_tokens.weight", self.root_module)
    }

    pub fn final_norm(&self) -> NormSpec {
        NormSpec { name: format!("{}.norm.weight", self.root_module), size: self.hidden_size }
    }

    /// Returns a norm of the residual stream, from its `name` within the layer.
    pub fn layer_norm(&self, layer: usize, name: &str) -> NormSpec {
        NormSpec { name: self.in_layer(layer, &format!("{name}.weight")), size: self.hidden_size }
    }

    /// Returns a layer's query norm and key norm, if it has them.
    pub fn qk_norms(&self, layer: usize) -> Option<[NormSpec; 2]> {
        let attention = &self.layers[layer].attention;
        let [q_size, k_size] = match attention.qk_norm? {
            QkNorm::EachHead => [attention.heads.head_dim; 2],
            QkNorm::AllHeads => [attention.heads.q_size(), attention.heads.kv_size()],
        };
        Some([("q_norm", q_size), ("k_norm", k_size)].map(|(name, size)| NormSpec {
            name: self.in_layer(layer, &format!("self_attn.{name}.weight")),
            size,
        }))
    }

    pub fn attention_projections(&self, layer: usize) -> BlockProjections {
        let attention = &self.layers[layer].attention;
        let block = self.in_layer(layer, "self_attn");
        let (q_size, kv_size) = (attention.heads.q_size(), attention.heads.kv_size());
        let parts = [("q_proj", q_size), ("k_proj", kv_size), ("v_proj", kv_size)];
        let fused_name = attention.is_fused.then_some("qkv_proj");
        BlockProjections {
            inputs: self.input_projections(&block, &parts, fused_name, attention.qkv_bias),
            output: self.output_projection(&block, "o_proj", q_size, attention.output_bias),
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

    /// Returns every projection of every layer, in the order in which they run.
    pub fn all_projections(&self) -> impl Iterator<Item = ProjectionSpec> {
        (0..self.layers.len())
            .flat_map(|layer| [self.attention_projections(layer), self.mlp_projections(layer)])
            .flat_map(|block| block.inputs.into_iter().chain([block.output]))
    }

    /// Returns the name and shape of every tensor that a checkpoint must hold.
    pub fn tensor_shapes(&self) -> Vec<(String, Vec<usize>)> {
        let embedding_shape = vec![self.vocab_size, self.hidden_size];
        let mut tensors = vec![(self.embedding_name(), embedding_shape.clone())];
        if !self.tie_word_embeddings {
            tensors.push((LM_HEAD.to_owned(), embedding_shape));
        }
        tensors.extend(self.all_norms().into_iter().map(|norm| (norm.name, vec![norm.size])));
        for projection in self.all_projections() {
            let ProjectionSpec { name, out_features, in_features, .. } = &projection;
            tensors.push((format!("{name}.weight"), vec![*out_features, *in_features]));
            if projection.has_bias {
                tensors.push((format!("{name}.bias"), vec![*out_features]));
            }
        }
        tensors
    }

    fn all_norms(&self) -> Vec<NormSpec> {
        let mut norms = vec![self.final_norm()];
        for (index, layer) in self.layers.iter().enumerate() {
            for ResidualConfig { pre_norm, post_norm, .. } in
                [layer.attention.residual, layer.mlp.residual]
            {
                let names = pre_norm.into_iter().chain(post_norm);
                norms.extend(names.map(|name| self.layer_norm(index, name)));
            }
            norms.extend(self.qk_norms(index).into_iter().flatten());
        }
        norms
    }

    fn in_layer(&self, layer: usize, name: &str) -> String {
        format!("{}.layers.{layer}.{name}", self.root_module)
    }

    /// Returns one projection for each of `parts`, or a single one if there is a `fused_name`.
    fn input_projections(
        &self,
        block: &str,
        parts: &[(&'static str, usize)],
        fused_name: Option<&str>,
        has_bias: bool,
    ) -> Vec<ProjectionSpec> {
        let projection = |name: &str, out_features, fused_parts| ProjectionSpec {
            name: format!("{block}.{name}"),
            out_features,
            in_features: self.hidden_size,
            has_bias,
            fused_parts,
        };
        match fused_name {
            Some(name) => {
                let width = parts.iter().map(|(_, width)| width).sum();
                vec![projection(name, width, parts.to_vec())]
            }
            None => parts.iter().map(|&(name, width)| projection(name, width, vec![])).collect(),
        }
    }

    fn output_projection(
        &self,
        block: &str,
        name: &str,
        in_features: usize,
        has_bias: bool,
    ) -> ProjectionSpec {
        ProjectionSpec {
            name: format!("{block}.{name}"),
            out_features: self.hidden_size,
            in_features,
            has_bias,
            fused_parts: vec![],
        }
    }
}
