//! `model.remote` describes a chat model on a server, for later stages to call.

use crate::inference::remote;
use crate::ops::prelude::*;
use crate::services::chat::{Api, ChatModel, OPENAI};
use crate::services::endpoint::{ConnectionConfig, Endpoint};

/// tunegraph decides these fields of a request, so `options` may not set them.
const RESERVED_FIELDS: [&str; 4] = ["model", "messages", "stream", "n"];

/// Names a chat model on an OpenAI-compatible server.
///
/// Use it as a judge, teacher or evaluator, or in `model.generate`. This stage sends no requests.
/// Stages that use the model cache each reply, and never request it again.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ModelRemote {
    /// The model's name on the server.
    #[schemars(length(min = 1))]
    model: String,
    /// The route to ask. `completions` sends a plain `prompt` as it is, with no chat template.
    #[serde(default)]
    api: Api,
    /// Extra fields for each request, such as `reasoning_effort`. A null removes a field.
    #[serde(default)]
    options: Row,
    #[serde(flatten)]
    connection: ConnectionConfig,
}

impl Operator for ModelRemote {
    fn spec() -> OperatorSpec {
        let spec = OperatorSpec::new("model.remote", [], [REMOTE_MODEL.output("model")]);
        OperatorSpec { version: remote::REQUEST_VERSION, ..spec }
    }

    fn check(&self, checker: &mut ParamChecker) {
        remote::check_connection(&self.connection, &OPENAI, checker);
        for field in RESERVED_FIELDS {
            if self.options.contains_key(field) {
                let message = format!("`{field}` cannot be set in `options`");
                checker.fail(&format!("options.{field}"), message, "remove it");
            }
        }
    }

    fn endpoint(&self) -> Option<Endpoint> {
        self.connection.resolve_endpoint(&OPENAI).ok()
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let model =
            ChatModel { model: self.model.clone(), api: self.api, options: self.options.clone() };
        let endpoint = self.endpoint().context("`url` is not valid")?;
        remote::RemoteModel::write(&model, &endpoint, &job.output_folder("model")?)
    }
}
