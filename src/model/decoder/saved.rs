//! Keeps an activation from the forward pass for the backward pass, in bf16 unless the model is f32.

use anyhow::Result;

use super::pass::PassContext;
use crate::model::backend::Backend;

pub enum SavedActivation<B: Backend> {
    Exact(B::Matrix),
    Rounded(B::Bf16Matrix),
}

impl<B: Backend> SavedActivation<B> {
    pub fn new(pass: &PassContext<B>, x: B::Matrix) -> Result<Self> {
        Ok(if pass.settings.saves_in_bf16 {
            Self::Rounded(pass.backend.to_bf16(&x)?)
        } else {
            Self::Exact(x)
        })
    }

    pub fn restore(self, pass: &PassContext<B>) -> Result<B::Matrix> {
        match self {
            Self::Exact(x) => Ok(x),
            Self::Rounded(x) => pass.backend.widen_bf16(&x),
        }
    }
}
