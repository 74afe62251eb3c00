//! An HTTP server on the loopback, whose every answer a test chooses.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) method: String,
    pub(crate) target: String,
    /// How many requests with this method and target are already in the server's log.
    pub(crate) repeats: usize,
    headers: HashMap<String, String>,
}

impl Request {
    fn read(stream: &TcpStream) -> Option<Self> {
        let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
        let first = lines.next()?;
        let mut words = first.split(' ').map(str::to_owned);
        let headers = lines.map_while(|line| {
            let (name, value) = line.split_once(": ")?;
            Some((name.to_lowercase(), value.to_owned()))
        });
        let (method, target) = (words.next()?, words.next()?);
        Some(Self { method, target, repeats: 0, headers: headers.collect() })
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    pub(crate) fn file_name(&self) -> &str {
        self.target.rsplit('/').next().unwrap()
    }
}

pub(crate) struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
    ending: Ending,
}

enum Ending {
    Close,
    /// The connection stays open until the client closes it.
    Stall,
    /// The same, and not even the status is sent.
    Silence,
}

impl Reply {
    pub(crate) fn new(status: u16, body: impl AsRef<[u8]>) -> Self {
        let body = body.as_ref().to_vec();
        let headers = vec![("content-length", body.len().to_string())];
        Self { status, headers, body, ending: Ending::Close }
    }

    pub(crate) fn status(status: u16) -> Self {
        Self::new(status, "")
    }

    pub(crate) fn silence() -> Self {
        Self { ending: Ending::Silence, ..Self::status(200) }
    }

    /// A file, or the range of it that was asked for.
    pub(crate) fn file(request: &Request, contents: impl AsRef<[u8]>) -> Self {
        let contents = contents.as_ref();
        let Some(range) = request.header("range") else { return Self::new(200, contents) };
        let start: usize = range["bytes=".len()..].trim_end_matches('-').parse().unwrap();
        let size = contents.len();
        Self::new(206, &contents[start..])
            .with("content-range", format!("bytes {start}-{}/{size}", size - 1))
    }

    pub(crate) fn with(self, name: &'static str, value: impl Display) -> Self {
        let mut reply = self.without(name);
        reply.headers.push((name, value.to_string()));
        reply
    }

    pub(crate) fn without(mut self, name: &str) -> Self {
        self.headers.retain(|header| header.0 != name);
        self
    }

    /// Closes the connection after this much of the body.
    pub(crate) fn cut_after(mut self, bytes: usize) -> Self {
        self.body.truncate(bytes);
        self
    }

    pub(crate) fn stall_after(self, bytes: usize) -> Self {
        Self { ending: Ending::Stall, ..self.cut_after(bytes) }
    }

    fn send(&self, request: &Request, mut stream: &TcpStream) -> io::Result<()> {
        if !matches!(self.ending, Ending::Silence) {
            let mut bytes = format!("HTTP/1.1 {} Mock\r\n", self.status).into_bytes();
            for (name, value) in &self.headers {
                write!(bytes, "{name}: {value}\r\n")?;
            }
            bytes.extend(b"connection: close\r\n\r\n");
            if request.method != "HEAD" {
                bytes.extend(&self.body);
            }
            stream.write_all(&bytes)?;
        }
        if !matches!(self.ending, Ending::Close) {
            io::copy(&mut stream, &mut io::sink())?;
        }
        Ok(())
    }
}

/// It also acts as an HTTP or SOCKS 5 proxy, which answers for any host itself.
pub(crate) struct Server {
    pub(crate) port: u16,
    log: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub(crate) fn start(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), log: Arc::default() };
        let (log, answer) = (server.log.clone(), Arc::new(answer));
        thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap) {
                let (log, answer) = (log.clone(), answer.clone());
                // A client may hang up at any point, so errors are of no interest.
                thread::spawn(move || serve(&stream, &log, &*answer));
            }
        });
        server
    }

    pub(crate) fn address(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// The requests since the last call.
    pub(crate) fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.log.lock().unwrap())
    }

    /// The `Range` of each request to the storage server since the last call.
    pub(crate) fn take_ranges(&self) -> Vec<String> {
        let requests = self.take_requests();
        let downloads = requests.iter().filter(|request| request.file_name() == "storage");
        downloads.map(|request| request.header("range").unwrap_or("all").to_owned()).collect()
    }
}

fn serve(
    mut stream: &TcpStream,
    log: &Mutex<Vec<Request>>,
    answer: &dyn Fn(&Request) -> Reply,
) -> io::Result<()> {
    let mut first_byte = [0];
    stream.peek(&mut first_byte)?;
    if first_byte == [5] {
        accept_socks(stream)?;
    }
    while let Some(mut request) = Request::read(stream) {
        let mut log = log.lock().unwrap();
        let is_same = |old: &&Request| old.method == request.method && old.target == request.target;
        request.repeats = log.iter().filter(is_same).count();
        log.push(request.clone());
        drop(log);
        if request.method != "CONNECT" {
            return answer(&request).send(&request, stream);
        }
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    }
    Ok(())
}

/// The handshake of RFC 1928, with no password, for a host that is given by name.
fn accept_socks(mut stream: &TcpStream) -> io::Result<()> {
    let read = |mut stream: &TcpStream, count: usize| {
        let mut bytes = vec![0; count];
        stream.read_exact(&mut bytes).map(|()| bytes)
    };
    let methods = read(stream, 2)?[1];
    read(stream, methods.into())?;
    stream.write_all(&[5, 0])?;
    let request = read(stream, 5)?;
    assert_eq!(request[3], 3, "the client resolved the host itself");
    read(stream, usize::from(request[4]) + 2)?;
    stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])
}
