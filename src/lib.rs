pub mod model;
pub mod random;
pub mod text;
pub mod train;
