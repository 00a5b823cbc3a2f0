//! The four ways in which a request fails.

use super::connection::causes;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the object was changed meanwhile")]
    Conflict,
    #[error("the object does not exist")]
    NotFound,
    /// The request had no effect, and would have none if it were repeated.
    #[error("the API server refused: {0}")]
    Refused(String),
    /// A write may or may not have happened.
    #[error("the API server did not answer: {0}")]
    Unavailable(String),
}

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

impl Error {
    /// Takes an object that does not exist for an answer.
    pub fn optional<T>(result: Result<T, Self>) -> Result<Option<T>, Self> {
        match result {
            Err(Self::NotFound) => Ok(None),
            found => found.map(Some),
        }
    }

    pub fn unreadable(error: serde_json::Error) -> Self {
        Self::Unavailable(format!("unreadable answer: {error}"))
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => match status.code {
                404 => Self::NotFound,
                409 => Self::Conflict,
                400 | 403 | 413 | 422 => Self::Refused(status.message),
                code => Self::Unavailable(format!("{code} {}", status.message)),
            },
            other => Self::Unavailable(causes(&other)),
        }
    }
}
