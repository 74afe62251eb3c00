//! Decoding HEIC with the system's libheif, which is loaded when it is first needed.
//!
//! The declarations follow `libheif/heif.h` 1.15, whose ABI later versions keep.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use image::metadata::Orientation;
use image::{ColorType, RgbImage, RgbaImage};
use libloading::Library;
use overdub_core::{Error, ErrorKind, Result};

use super::decode::{check_declared_size, undecodable};
use super::footprint;
use super::memory::{self, Footprint};
use super::profile::Profile;
use super::render::{ImageInfo, unmultiplied};
use crate::geometry::Size;

const NAMES: &[&str] = if cfg!(windows) {
    &["heif.dll", "libheif.dll"]
} else if cfg!(target_os = "macos") {
    &["libheif.1.dylib", "/opt/homebrew/lib/libheif.1.dylib", "/usr/local/lib/libheif.1.dylib"]
} else {
    &["libheif.so.1"]
};
const MISSING: &str = "HEIC needs libheif 1.12 or later; install it with `apt install libheif1`, \
    `brew install libheif` or `conda install libheif`, or convert the photo to JPEG";

const COLORSPACE_RGB: c_int = 1;
const CHROMA_INTERLEAVED_RGBA: c_int = 11;
const CHANNEL_INTERLEAVED: c_int = 10;

/// The brands that a file's first box names. There are none unless it is an ISO base media file.
pub(super) fn brands(bytes: &[u8]) -> impl Iterator<Item = &[u8; 4]> {
    match bytes.as_chunks::<4>().0 {
        [size, [b'f', b't', b'y', b'p'], brands @ ..] => {
            brands.iter().take((u32::from_be_bytes(*size) as usize / 4).saturating_sub(2))
        }
        _ => [].iter().take(0),
    }
}

/// Whether the file has one of the brands of HEIF with HEVC.
pub(super) fn is_heic(bytes: &[u8]) -> bool {
    brands(bytes).any(|brand| matches!(brand, b"heic" | b"heix" | b"heim" | b"heis"))
}

/// The primary image. libheif applies the file's rotation, mirroring and crop, which in this format
/// take the place of the EXIF orientation.
pub(super) fn decode(bytes: &[u8]) -> Result<RgbImage> {
    static HEIF: LazyLock<Option<Heif>> =
        LazyLock::new(|| NAMES.iter().copied().find_map(Heif::load));
    HEIF.as_ref().ok_or_else(|| Error::new(ErrorKind::Unsupported, MISSING))?.decode(bytes)
}

type Object = *mut c_void;

#[repr(C)]
struct Status {
    code: c_int,
    subcode: c_int,
    message: *const c_char,
}

impl Status {
    /// # Safety
    ///
    /// The object that the failed call was made on must still exist, because it holds the message.
    unsafe fn check(self) -> Result<()> {
        match self.code {
            0 => Ok(()),
            code if self.message.is_null() => Err(undecodable(format!("libheif's error {code}"))),
            // SAFETY: libheif ends a message with a zero, and the caller keeps it alive.
            _ => Err(undecodable(unsafe { CStr::from_ptr(self.message) }.to_string_lossy())),
        }
    }
}

/// The first fields of `heif_color_profile_nclx`.
#[repr(C)]
struct Nclx {
    version: u8,
    primaries: c_int,
    transfer: c_int,
}

/// An object of libheif's, or null, with the function that releases it.
struct Owned(Object, unsafe extern "C" fn(Object));

impl Drop for Owned {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: the object is ours alone, and this is the function for its kind.
            unsafe { self.1(self.0) }
        }
    }
}

struct Heif {
    context_alloc: unsafe extern "C" fn() -> Object,
    context_free: unsafe extern "C" fn(Object),
    read: unsafe extern "C" fn(Object, *const u8, usize, *const c_void) -> Status,
    primary: unsafe extern "C" fn(Object, *mut Object) -> Status,
    handle_width: unsafe extern "C" fn(Object) -> c_int,
    handle_height: unsafe extern "C" fn(Object) -> c_int,
    is_premultiplied: unsafe extern "C" fn(Object) -> c_int,
    icc_len: unsafe extern "C" fn(Object) -> usize,
    icc: unsafe extern "C" fn(Object, *mut u8) -> Status,
    nclx: unsafe extern "C" fn(Object, *mut Object) -> Status,
    nclx_free: unsafe extern "C" fn(Object),
    handle_release: unsafe extern "C" fn(Object),
    decode: unsafe extern "C" fn(Object, *mut Object, c_int, c_int, *const c_void) -> Status,
    width: unsafe extern "C" fn(Object, c_int) -> c_int,
    height: unsafe extern "C" fn(Object, c_int) -> c_int,
    bits: unsafe extern "C" fn(Object, c_int) -> c_int,
    plane: unsafe extern "C" fn(Object, c_int, *mut c_int) -> *const u8,
    release: unsafe extern "C" fn(Object),
    /// Keeps those functions loaded.
    _library: Library,
}

impl Heif {
    fn load(name: &str) -> Option<Self> {
        // SAFETY: loading libheif only registers its decoders, and each type is that of its header.
        unsafe {
            let library = Library::new(name).ok()?;
            // This loads the plug-ins. Before 1.13 there were none, and no such function.
            if let Ok(init) = library.get::<unsafe extern "C" fn(Object) -> Status>("heif_init") {
                init(null_mut());
            }
            Some(Self {
                context_alloc: *library.get("heif_context_alloc").ok()?,
                context_free: *library.get("heif_context_free").ok()?,
                read: *library.get("heif_context_read_from_memory_without_copy").ok()?,
                primary: *library.get("heif_context_get_primary_image_handle").ok()?,
                handle_width: *library.get("heif_image_handle_get_width").ok()?,
                handle_height: *library.get("heif_image_handle_get_height").ok()?,
                is_premultiplied: *library.get("heif_image_handle_is_premultiplied_alpha").ok()?,
                icc_len: *library.get("heif_image_handle_get_raw_color_profile_size").ok()?,
                icc: *library.get("heif_image_handle_get_raw_color_profile").ok()?,
                nclx: *library.get("heif_image_handle_get_nclx_color_profile").ok()?,
                nclx_free: *library.get("heif_nclx_color_profile_free").ok()?,
                handle_release: *library.get("heif_image_handle_release").ok()?,
                decode: *library.get("heif_decode_image").ok()?,
                width: *library.get("heif_image_get_width").ok()?,
                height: *library.get("heif_image_get_height").ok()?,
                bits: *library.get("heif_image_get_bits_per_pixel").ok()?,
                plane: *library.get("heif_image_get_plane_readonly").ok()?,
                release: *library.get("heif_image_release").ok()?,
                _library: library,
            })
        }
    }

    fn decode(&self, bytes: &[u8]) -> Result<RgbImage> {
        // SAFETY: an object is used only after the call that makes it has succeeded. They are dropped
        // in reverse order, and `bytes`, which the context borrows, outlives them all.
        unsafe {
            let context = Owned((self.context_alloc)(), self.context_free);
            (self.read)(context.0, bytes.as_ptr(), bytes.len(), null()).check()?;
            let mut handle = Owned(null_mut(), self.handle_release);
            (self.primary)(context.0, &raw mut handle.0).check()?;
            let [width, height] =
                [self.handle_width, self.handle_height].map(|of| of(handle.0) as u32);
            let size = Size::new(width, height);
            check_declared_size(size, bytes.len(), None)?;
            let stored = ImageInfo {
                size,
                color: ColorType::Rgba8,
                orientation: Orientation::NoTransforms,
                profile: self.profile(&handle)?,
                scratch: footprint::heic_scratch(size),
            };
            stored.render(|| {
                let mut image = Owned(null_mut(), self.release);
                (self.decode)(
                    handle.0,
                    &raw mut image.0,
                    COLORSPACE_RGB,
                    CHROMA_INTERLEAVED_RGBA,
                    null(),
                )
                .check()?;
                let mut pixels = self.pixels(&image, size)?;
                if (self.is_premultiplied)(handle.0) != 0 {
                    for [colour @ .., alpha] in pixels.as_chunks_mut::<4>().0 {
                        let alpha = u16::from(*alpha);
                        *colour = colour.map(|level| unmultiplied(level.into(), alpha, 255) as u8);
                    }
                }
                Ok(pixels.into())
            })
        }
    }

    /// An image's ICC profile, or else its code points.
    ///
    /// # Safety
    ///
    /// `handle` must be an image's handle.
    unsafe fn profile(&self, handle: &Owned) -> Result<Option<Profile>> {
        // SAFETY: the buffer has the length that libheif asks for, and the code points are read only
        // after the call that allocates them has succeeded.
        unsafe {
            let len = (self.icc_len)(handle.0);
            if len > 0 {
                return memory::with_reserved(Footprint { result: len as u64, scratch: 0 }, || {
                    let mut icc = vec![0; len];
                    (self.icc)(handle.0, icc.as_mut_ptr()).check()?;
                    Ok(Some(Profile::Icc(icc)))
                });
            }
            let mut nclx = null_mut();
            if (self.nclx)(handle.0, &raw mut nclx).code != 0 || nclx.is_null() {
                return Ok(None);
            }
            let nclx = Owned(nclx, self.nclx_free);
            let Nclx { primaries, transfer, .. } = nclx.0.cast::<Nclx>().read();
            Ok(Profile::from_code_points(primaries as u8, transfer as u8))
        }
    }

    /// # Safety
    ///
    /// `image` must be a decoded image.
    unsafe fn pixels(&self, image: &Owned, declared: Size) -> Result<RgbaImage> {
        let mut stride = 0;
        // SAFETY: these only read the image, and give -1 or null if it lacks the channel.
        let ([width, height, bits], plane) = unsafe {
            let sizes =
                [self.width, self.height, self.bits].map(|of| of(image.0, CHANNEL_INTERLEAVED));
            (sizes, (self.plane)(image.0, CHANNEL_INTERLEAVED, &raw mut stride))
        };
        if plane.is_null() || bits != 32 || width < 1 || height < 1 || stride / 4 < width {
            return Err(undecodable("it has no 8-bit form"));
        }
        // Codecs round a size up to whole blocks, but room was made for no more than that.
        let decoded = Size::new(width as u32, height as u32);
        if footprint::pixel_count(decoded) > 2 * footprint::pixel_count(declared) + (1 << 20) {
            return Err(undecodable(format!("it declares {declared} pixels, but holds {decoded}")));
        }
        let mut pixels = RgbaImage::new(decoded.width, decoded.height);
        for (y, row) in pixels.chunks_exact_mut(4 * width as usize).enumerate() {
            // SAFETY: the plane has `height` rows, `stride` bytes apart, of `width` 4-byte pixels.
            row.copy_from_slice(unsafe {
                std::slice::from_raw_parts(plane.add(y * stride as usize), row.len())
            });
        }
        Ok(pixels)
    }
}
