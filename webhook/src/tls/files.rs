//! A certificate that someone else keeps in files.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::Context;

use super::Pair;

/// Kubernetes updates a mounted Secret by swapping a symlink, which polling cannot miss.
const POLL: Duration = Duration::from_secs(1);

pub struct Files {
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl Files {
    /// Hands the pair to `serve`, and does so again in the background whenever it changes.
    pub fn follow(
        self,
        serve: impl Fn(&Pair) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<()> {
        let first = self.read()?;
        serve(&first).context("--tls-cert and --tls-key are not a usable pair")?;
        let mut last = Some(first);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(POLL).await;
                let read = self.read();
                if read.as_ref().ok() == last.as_ref() {
                    continue;
                }
                last = read.as_ref().ok().cloned();
                match read.and_then(|pair| serve(&pair)).map_err(|why| format!("{why:#}")) {
                    Ok(()) => tracing::info!("reloaded the certificate"),
                    Err(error) => tracing::warn!(error, "keeping the last good certificate"),
                }
            }
        });
        Ok(())
    }

    fn read(&self) -> anyhow::Result<Pair> {
        let read = |flag, path: &PathBuf| {
            fs::read_to_string(path)
                .with_context(|| format!("cannot read {flag} {}", path.display()))
        };
        Ok(Pair { cert: read("--tls-cert", &self.cert)?, key: read("--tls-key", &self.key)? })
    }
}
