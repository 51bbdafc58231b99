use crate::inference::remote;
use crate::ops::prelude::*;
use crate::services::chat::{ChatModel, OPENAI};
use crate::services::endpoint::{Connection, Endpoint};

/// A chat model on a server that speaks OpenAI's protocol, for use as a judge, teacher or evaluator, or in `model.generate`.
///
/// This stage sends nothing. Those that use the model keep each reply, and never ask for it again.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Remote {
    /// What the server calls the model.
    #[schemars(length(min = 1))]
    model: String,
    /// Further fields for each request, such as `reasoning_effort`. A null takes a field out.
    #[serde(default)]
    options: Row,
    #[serde(flatten)]
    connection: Connection,
}

impl Operator for Remote {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("model.remote", [], [REMOTE_MODEL.output("model")])
    }

    fn check(&self, checker: &mut ParamChecker) {
        remote::check_connection(&self.connection, &OPENAI, checker);
        for field in ["model", "messages", "stream", "n"] {
            if self.options.contains_key(field) {
                let message = format!("`{field}` is not a pipeline's to set here");
                checker.fail(&format!("options.{field}"), message, "remove it");
            }
        }
    }

    fn endpoint(&self) -> Option<Endpoint> {
        self.connection.endpoint(&OPENAI).ok()
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let model = ChatModel { model: self.model.clone(), options: self.options.clone() };
        let endpoint = self.endpoint().context("`url` is not valid")?;
        remote::RemoteModel::write(&model, &endpoint, &job.folder("model")?)
    }
}
