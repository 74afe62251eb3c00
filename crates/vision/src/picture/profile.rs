//! Converting samples from the colour space that a file declares to sRGB.

use std::collections::VecDeque;
use std::panic::catch_unwind;
use std::sync::{Arc, Mutex, PoisonError};

use image::{DynamicImage, ExtendedColorType};
use moxcms::{
    CicpProfile, ColorProfile, DataColorSpace, Layout, MatrixCoefficients, ToneReprCurve,
    TransferCharacteristics, Transform8BitExecutor, Transform16BitExecutor, TransformExecutor,
    TransformOptions,
};
use overdub_core::Result;
use twox_hash::XxHash3_64;

use super::decode::undecodable;
use super::{footprint, memory};

/// Building a conversion takes longer than decoding a small photo, and a data set has few profiles.
const MAX_CACHED: usize = 16;
/// The profiles for sRGB that are in use round its curve and primaries in ways that differ by this much.
const SRGB_TOLERANCE: u8 = 2;

/// What a file says that its samples mean.
pub(super) enum Profile {
    Icc(Vec<u8>),
    /// The primaries and the transfer function, as ITU-T H.273 numbers them.
    CodePoints([u8; 2]),
}

/// From a profile to sRGB, for samples of one type.
#[derive(Clone)]
pub(super) enum Conversion {
    Bits8(Arc<Transform8BitExecutor>),
    Bits16(Arc<Transform16BitExecutor>),
    /// From CMYK, and then by a table from each level to that with its black point compensated.
    Inks(Arc<Transform8BitExecutor>, Arc<[u8; 256]>),
}

impl Profile {
    /// Makes a profile from H.273's code points. Returns `None` for high dynamic range, which has
    /// no single rendering in sRGB.
    pub(super) fn from_code_points(primaries: u8, transfer: u8) -> Option<Self> {
        const UNSPECIFIED: u8 = 2;
        const SRGB_PRIMARIES: u8 = 1;
        const SRGB_TRANSFER: u8 = 13;
        const PQ: u8 = 16;
        const HLG: u8 = 18;
        let transfer = match transfer {
            PQ | HLG => return None,
            // The curve of BT.709, which has four numbers, describes a camera and not a display.
            UNSPECIFIED | 1 | 6 | 14 | 15 => SRGB_TRANSFER,
            other => other,
        };
        let primaries = if primaries == UNSPECIFIED { SRGB_PRIMARIES } else { primaries };
        Some(Self::CodePoints([primaries, transfer]))
    }

    /// Makes the conversion to sRGB, or returns `None` if the samples should stay as they are. That
    /// is so for sRGB and, as in browsers, for a profile that is damaged or is for another kind of
    /// samples.
    pub(super) fn conversion(&self, samples: ExtendedColorType) -> Result<Option<Conversion>> {
        type Entry = ((u64, ExtendedColorType), Option<Conversion>);
        static CACHE: Mutex<VecDeque<Entry>> = Mutex::new(VecDeque::new());
        let cache = || CACHE.lock().unwrap_or_else(PoisonError::into_inner);
        let bytes = match self {
            Self::Icc(bytes) => &bytes[..],
            Self::CodePoints(numbers) => numbers,
        };
        let key = (XxHash3_64::oneshot(bytes), samples);
        if let Some((_, conversion)) = cache().iter().find(|(cached, _)| *cached == key) {
            return Ok(conversion.clone());
        }
        let conversion = memory::with_reserved(footprint::of_profile(bytes.len()), || {
            Ok(catch_unwind(|| Conversion::new(self.parse()?, samples)).ok().flatten())
        })?;
        let mut cache = cache();
        cache.truncate(MAX_CACHED - 1);
        cache.push_front((key, conversion.clone()));
        Ok(conversion)
    }

    fn parse(&self) -> Option<ColorProfile> {
        match *self {
            Self::Icc(ref bytes) => ColorProfile::new_from_slice(bytes).ok(),
            Self::CodePoints([primaries, transfer]) => {
                Some(ColorProfile::new_from_cicp(CicpProfile {
                    color_primaries: primaries.try_into().ok()?,
                    transfer_characteristics: transfer.try_into().ok()?,
                    matrix_coefficients: MatrixCoefficients::Identity,
                    full_range: true,
                }))
            }
        }
    }
}

impl Conversion {
    fn new(mut profile: ColorProfile, samples: ExtendedColorType) -> Option<Self> {
        use DataColorSpace::{Cmyk, Gray, Rgb};
        let mut srgb = ColorProfile::new_srgb();
        let (from, to) = match (profile.color_space, samples.channel_count()) {
            // moxcms takes four inks as it would RGBA.
            (Cmyk, _) if samples == ExtendedColorType::Cmyk8 => (Layout::Rgba, Layout::Rgb),
            _ if samples == ExtendedColorType::Cmyk8 => return None,
            (Gray, 1) => (Layout::Gray, Layout::Gray),
            (Gray, 2) => (Layout::GrayAlpha, Layout::GrayAlpha),
            (Rgb, 3) => (Layout::Rgb, Layout::Rgb),
            (Rgb, 4) => (Layout::Rgba, Layout::Rgba),
            _ => return None,
        };
        if profile.color_space == Gray {
            (srgb.color_space, srgb.gray_trc) = (Gray, srgb.red_trc.clone());
            // moxcms takes only a grey profile whose curve gives luminance.
            if profile.pcs == DataColorSpace::Lab {
                profile.gray_trc = Some(luminance_curve(&profile.gray_trc?)?);
                profile.pcs = DataColorSpace::Xyz;
            }
        }
        let options = TransformOptions { allow_use_cicp_transfer: false, ..Default::default() };
        let transform = profile.create_transform_8bit(from, &srgb, to, options).ok()?;
        if profile.color_space == Cmyk {
            let levels = black_point_compensation(&*transform)?;
            return Some(Self::Inks(transform, levels.into()));
        }
        if !is_worth_applying(&*transform, from.channels()) {
            return None;
        }
        if samples.bits_per_pixel() == 8 * u16::from(samples.channel_count()) {
            return Some(Self::Bits8(transform));
        }
        profile.create_transform_16bit(from, &srgb, to, options).ok().map(Self::Bits16)
    }

    /// Converts an image of the type that this was made for. Alpha stays as it is.
    pub(super) fn apply(&self, image: &mut DynamicImage) -> Result<()> {
        use DynamicImage::*;
        match (self, image) {
            (Self::Bits8(transform), ImageLuma8(image)) => in_place(&**transform, image),
            (Self::Bits8(transform), ImageLumaA8(image)) => in_place(&**transform, image),
            (Self::Bits8(transform), ImageRgb8(image)) => in_place(&**transform, image),
            (Self::Bits8(transform), ImageRgba8(image)) => in_place(&**transform, image),
            (Self::Bits16(transform), ImageLuma16(image)) => in_place(&**transform, image),
            (Self::Bits16(transform), ImageLumaA16(image)) => in_place(&**transform, image),
            (Self::Bits16(transform), ImageRgb16(image)) => in_place(&**transform, image),
            (Self::Bits16(transform), ImageRgba16(image)) => in_place(&**transform, image),
            _ => Err(undecodable("its samples aren't of the type that it declares")),
        }
    }
}

/// Writes the colours of CMYK inks, where 0 is no ink. Without a profile, the inks are taken to be ideal.
pub(super) fn inks_to_rgb(
    conversion: Option<&Conversion>,
    inks: &[u8],
    colours: &mut [u8],
) -> Result<()> {
    if let Some(Conversion::Inks(transform, compensated)) = conversion {
        transform.transform(inks, colours).map_err(undecodable)?;
        colours.iter_mut().for_each(|level| *level = compensated[usize::from(*level)]);
        return Ok(());
    }
    for (inks, colour) in inks.as_chunks::<4>().0.iter().zip(colours.as_chunks_mut::<3>().0) {
        let [passed @ .., unblackened] = inks.map(|ink| u32::from(255 - ink));
        *colour = passed.map(|light| ((light * unblackened + 127) / 255) as u8);
    }
    Ok(())
}

/// The levels that make the darkest print black, as in Little CMS and Photoshop. Ink never absorbs all
/// light, so a print would otherwise look faded.
fn black_point_compensation(transform: &Transform8BitExecutor) -> Option<[u8; 256]> {
    const LUMINANCE_WEIGHTS: [f64; 3] = [0.2126, 0.7152, 0.0722];
    /// The luminance of mid-grey, whose lightness is 50.
    const MAX_BLACK: f64 = 0.184;
    let curve = TransferCharacteristics::Srgb;
    let light = |level: u8| curve.linearize(f64::from(level) / 255.0);
    let mut darkest = [0; 3];
    transform.transform(&[255; 4], &mut darkest).ok()?;
    let shares =
        darkest.into_iter().zip(LUMINANCE_WEIGHTS).map(|(level, weight)| weight * light(level));
    let black = shares.sum::<f64>().min(MAX_BLACK);
    Some(std::array::from_fn(|level| {
        let stretched = (light(level as u8) - black).max(0.0) / (1.0 - black);
        (255.0 * curve.gamma(stretched)).round() as u8
    }))
}

/// The curve that gives luminance where this one gives CIE lightness.
fn luminance_curve(lightness_curve: &ToneReprCurve) -> Option<ToneReprCurve> {
    let evaluator = lightness_curve.make_linear_evaluator().ok()?;
    let luminance = |level: u8| {
        let lightness = 100.0 * evaluator.evaluate_value(f32::from(level) / 255.0);
        let share =
            if lightness > 8.0 { ((lightness + 16.0) / 116.0).powi(3) } else { lightness / 903.3 };
        (65535.0 * share).round() as u16
    };
    Some(ToneReprCurve::Lut((0..=255).map(luminance).collect()))
}

/// Whether a transform differs from the identity, yet keeps white light, as that of any sound profile does.
fn is_worth_applying(transform: &Transform8BitExecutor, channels: usize) -> bool {
    // Each level of grey, and of each channel with the others at 0 or at 255. The last is white.
    let mut probe = Vec::new();
    for level in 0..=255 {
        for (varied, others) in (0..channels).flat_map(|varied| [(varied, 0), (varied, 255)]) {
            probe.extend(
                (0..channels).map(|channel| if channel == varied { level } else { others }),
            );
        }
        probe.extend(std::iter::repeat_n(level, channels));
    }
    let mut converted = probe.clone();
    in_place(transform, &mut converted).is_ok()
        && converted.iter().rev().take(channels).all(|&level| level >= 192)
        && probe
            .iter()
            .zip(converted)
            .any(|(before, after)| before.abs_diff(after) > SRGB_TOLERANCE)
}

fn in_place<T: Copy + Default>(
    transform: &(dyn TransformExecutor<T> + Send + Sync),
    samples: &mut [T],
) -> Result<()> {
    // This is a whole number of pixels of one to four channels, and fits in the first-level cache.
    const RUN_LEN: usize = 12 * 512;
    let mut source = Vec::with_capacity(RUN_LEN);
    samples.chunks_mut(RUN_LEN).try_for_each(|run| {
        run.clone_into(&mut source);
        transform.transform(&source, run).map_err(undecodable)
    })
}
