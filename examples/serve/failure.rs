//! An error, as OpenAI's clients expect it.

use hyper::StatusCode;
use oxyfuse::Error;
use serde_json::{Value, json};

pub struct Failure {
    pub status: StatusCode,
    message: String,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl ToString) -> Failure {
        Failure { status, message: message.to_string() }
    }

    pub fn bad_request(message: impl ToString) -> Failure {
        Failure::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": null, "code": null } })
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        match error {
            Error::InvalidRequest { .. } | Error::Template { .. } => Failure::bad_request(error),
            // The model has no template. Its path is not the client's to see.
            Error::File { reason, .. } => Failure::bad_request(reason),
            Error::QueueFull { .. } => Failure::new(StatusCode::TOO_MANY_REQUESTS, error),
            _ => {
                eprintln!("{error}");
                Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error)
            }
        }
    }
}
