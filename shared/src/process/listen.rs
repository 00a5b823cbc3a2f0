//! Listening on the address that a flag names, in a cluster of either IP family.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket};

/// The length of the accept queue. The kernel lowers it to `somaxconn`.
const BACKLOG: u32 = 1024;

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {cause}; choose another address with {flag}")]
pub struct ListenError {
    pub(super) flag: &'static str,
    pub(super) address: SocketAddr,
    pub(super) cause: io::Error,
}

/// Parses `HOST:PORT`. An IPv6 address may lack its brackets, because `$(POD_IP):PORT` expands to
/// that form.
pub fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let bare = || {
        let (ip, port) = text.rsplit_once(':')?;
        Some(SocketAddr::new(ip.parse::<IpAddr>().ok()?, port.parse().ok()?))
    };
    text.parse().ok().or_else(bare).ok_or("write it as 127.0.0.1:8080 or [::]:8080")
}

/// `[::]` stands for every address of both families, or of IPv4 on a kernel without IPv6.
pub async fn listen(flag: &'static str, address: SocketAddr) -> Result<TcpListener, ListenError> {
    let listener = if address.ip() != Ipv6Addr::UNSPECIFIED {
        TcpListener::bind(address).await
    } else if let Ok(socket) = TcpSocket::new_v6() {
        listen_on_both(socket, address)
    } else {
        TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
    };
    listener.map_err(|cause| ListenError { flag, address, cause })
}

fn listen_on_both(socket: TcpSocket, address: SocketAddr) -> io::Result<TcpListener> {
    SockRef::from(&socket).set_only_v6(false)?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv6_address_needs_no_brackets() {
        let parsed = |text| parse_address(text).map(|address| address.to_string());
        assert_eq!(parsed("fd00::1:9443").unwrap(), "[fd00::1]:9443");
        assert_eq!(parsed(":::80").unwrap(), "[::]:80");
        assert_eq!(parsed("[::]:80").unwrap(), "[::]:80");
        assert_eq!(parsed("127.0.0.1:80").unwrap(), "127.0.0.1:80");
        assert!(parsed("localhost").unwrap_err().contains("127.0.0.1:8080"));
    }
}
