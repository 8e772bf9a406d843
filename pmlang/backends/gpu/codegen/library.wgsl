// Functions that kernels call, with NumPy's results where WGSL leaves them open.
// Each block is a template for the types that its "for" line lists; library.py fills in the rest.
// A pair is a signed 64-bit integer as two words, low word first.

// `hidden_zero` is 0, which the driver's compiler doesn't know; see arithmetic.py.

// for f32 f64 i64
fn hide_$T(a: $T) -> $T { return bitcast<$T>(bitcast<$U>(a) | $U(hidden_zero)); }

// for f32 f64
fn hide_second_$T(a: $T) -> $T { return bitcast<$T>(bitcast<$U>(a) + $U(hidden_zero)); }

// for bool
fn hide_bool(a: bool) -> bool { return a != (hidden_zero != 0u); }

// for f32
fn to_half_f32(a: f32) -> f32 {
  // A device's own conversion may round toward zero, or be dropped. This sum's last place is the result's.
  let shift = bitcast<f32>(clamp(bitcast<u32>(a) & 0x7f800000u, 113u << 23u, 142u << 23u) + (13u << 23u));
  let size = hide_f32(abs(hide_f32(a)) + shift) - shift;
  return copysign_f32(select(size, $INF, hide_bool(size > 65504.0)), a);
}

// for f32
fn to_bfloat_f32(a: f32) -> f32 {
  // Ties go to even. A NaN is made quiet instead, since a carry could turn it into a number.
  let bits = bitcast<u32>(hide_f32(a));
  return bitcast<f32>(select(bits + 0x7fffu + ((bits >> 16u) & 1u), bits | 0x400000u, isnan_f32(a)) & 0xffff0000u);
}

// for f32 f64
fn from_bits_$T(bits: $U) -> $T {
  // A compiler that assumes finite values drops the code around an infinity that it can see.
  return bitcast<$T>(bits ^ $U(hidden_zero));
}

// for f32 f64
fn isnan_$T(a: $T) -> bool { return (bitcast<$U>(a) & ($MAGNITUDE ^ $U(hidden_zero))) > $INFINITE; }

// for f32 f64
fn is_finite_$T(a: $T) -> bool { return (bitcast<$U>(a) & ($MAGNITUDE ^ $U(hidden_zero))) < $INFINITE; }

// for f32
fn refined_quotient_f32(a: f32, b: f32) -> f32 {
  // GPUs multiply by a reciprocal, which is a little off, and zero for the largest divisors.
  let is_huge = abs(b) > 8e37;
  let scale = select(1.0, 0.25, is_huge);
  let reciprocal = hide_f32(1.0 / (b * scale));
  let rough = a * hide_f32(scale) * reciprocal;
  let refined = fma(fma(-rough, b, a), select(reciprocal, 0.0, is_huge), rough);
  return select(rough, refined, abs(refined) > hide_f32(0.0));
}

// for f32 f64
fn is_negative_$T(a: $T) -> bool { return bitcast<$U>(a) > $MAGNITUDE; }

// for f32 f64
fn copysign_$T(a: $T, b: $T) -> $T {
  return bitcast<$T>((bitcast<$U>(a) & $MAGNITUDE) | (bitcast<$U>(b) & ~$MAGNITUDE));
}

// for f32 f64
fn min_$T(a: $T, b: $T) -> $T { return select(select(min(a, b), b, isnan_$T(b)), a, isnan_$T(a)); }

// for f32 f64
fn max_$T(a: $T, b: $T) -> $T { return select(select(max(a, b), b, isnan_$T(b)), a, isnan_$T(a)); }

// for f32 f64
fn sign_$T(a: $T) -> $T { return select(select(copysign_$T(1.0, a), 0.0, a == 0.0), a, isnan_$T(a)); }

// for f32
fn round_f32(a: f32) -> f32 { return round(a); }

// for f64
fn round_f64(a: f64) -> f64 {
  // Mesa's own doesn't send halves to the even number.
  let below = floor(a);
  let is_up = a - below > 0.5 || (a - below == 0.5 && floor(below * 0.5) != below * 0.5);
  return copysign_f64(below + f64(is_up), a);
}

// for f32 f64
fn less_multiple_$T(a: $T, k: $T, part: $T) -> $T {
  // The bound stops a compiler from adding up the parts of a constant, which would round it.
  return max(fma(k, -part, a), -1e30);
}

// for f32 f64
fn fmod_$T(a: $T, b: $T) -> $T {
  // Long division of the significands, which is exact.
  let x = bitcast<$U>(a) & $MAGNITUDE;
  let y = bitcast<$U>(b) & $MAGNITUDE;
  if (x >= $INFINITE || y > $INFINITE || y == 0) { return $NAN; }
  if (x < y) { return a; }
  let high = max(x >> $FRACTION, $U(1));
  let low = max(y >> $FRACTION, $U(1));
  let divisor = y - ((low - 1) << $FRACTION);
  var rest = (x - ((high - 1) << $FRACTION)) % divisor;
  for (var left = u32(high - low); left > 0u; left -= min(left, 8u)) { rest = (rest << min(left, 8u)) % divisor; }
  return copysign_$T($T(rest) * $EPSILON * bitcast<$T>(low << $FRACTION), a);
}

// for f32 f64
fn mod_$T(a: $T, b: $T) -> $T {
  let rest = fmod_$T(a, b);
  if (isnan_$T(rest)) { return rest; }
  return select(select(rest, rest + b, (rest < 0.0) != (b < 0.0)), copysign_$T(0.0, b), rest == 0.0);
}

// for f32 f64
fn floordiv_$T(a: $T, b: $T) -> $T {
  if (b == 0.0) { return a / b; }
  let rest = fmod_$T(a, b);
  if (isnan_$T(rest)) { return rest; }
  return round_$T((a - rest) / b) - $T(rest != 0.0 && (rest < 0.0) != (b < 0.0));
}

// for f32 f64
fn truncdiv_$T(a: $T, b: $T) -> $T {
  // A device's division may fall just short of a whole quotient.
  let quotient = a / b;
  return select(copysign_$T(floor(abs(quotient)), quotient), round_$T(quotient), fmod_$T(a, b) == 0.0);
}

// for f32 f64
fn pow_$T(a: $T, b: $T) -> $T {
  let size = abs(a);
  let is_whole = floor(b) == b;
  let is_odd = is_whole && floor(b * 0.5) != b * 0.5;
  var result = exp_$T(b * log_$T(size));
  if (is_whole && abs(b) < 32.0) {
    let n = u32(abs(b));
    let a2 = size * size;
    let a4 = a2 * a2;
    let a8 = a4 * a4;
    let low = select(1.0, size, (n & 1u) != 0u) * select(1.0, a2, (n & 2u) != 0u) * select(1.0, a4, (n & 4u) != 0u);
    let product = low * select(1.0, a8, (n & 8u) != 0u) * select(1.0, a8 * a8, (n & 16u) != 0u);
    result = select(product, 1.0 / product, b < 0.0);
  }
  result = select(result, 1.0, size == 1.0);
  result = select(result, copysign_$T(result, a), is_odd);
  if (isnan_$T(a) || isnan_$T(b) || (a < 0.0 && is_finite_$T(a) && !is_whole)) { result = $NAN; }
  return select(result, 1.0, (b == 0.0 && !isnan_$T(b)) || (a == 1.0 && !isnan_$T(a)));
}

// for f32
fn exp_f32(a: f32) -> f32 { return exp(a); }

// for f32
fn log_f32(a: f32) -> f32 {
  // Near 1, WGSL bounds only the absolute error of its own.
  return select(log(a), log1p_near_zero_f32(a - 1.0), abs(a - 1.0) < 0.29);
}

// for f64
fn exp_f64(a: f64) -> f64 {
  let x = clamp(a, -750.0, 710.0);
  let k = round(x * 1.4426950408889634);
  let z = fma(k, -1.9082149292705877e-10, less_multiple_f64(x, k, 0.6931471803691238));
  let half = i32(k) >> 1u;
  let first = bitcast<f64>(u64(u32(half + 1023)) << 52u);
  let second = bitcast<f64>(u64(u32(i32(k) - half + 1023)) << 52u);
  return select((1.0 + z * $EXPM1_SERIES) * first * second, a, isnan_f64(a));
}

// for f32 f64
fn expm1_$T(z: $T) -> $T { return select(exp_$T(z) - 1.0, z * $EXPM1_SERIES, abs(z) < 0.35); }

// for f32 f64
fn log1p_near_zero_$T(a: $T) -> $T {
  let s = a / (2.0 + a);
  let z = s * s;
  return 2.0 * s * $ATANH_SERIES;
}

// for f64
fn log_f64(a: f64) -> f64 {
  if (isnan_f64(a) || a < 0.0) { return $NAN; }
  if (a == 0.0) { return -$INF; }
  if (!is_finite_f64(a)) { return a; }
  let is_tiny = a < 1e-300;
  // The offset puts the significand between the square roots of one half and two.
  let bits = bitcast<u64>(select(a, a * 18446744073709551616.0, is_tiny));
  let exponent = (bits + 0x00095f619980c433lu) >> 52u;
  let significand = bitcast<f64>(bits - (exponent << 52u) + 0x3ff0000000000000lu);
  return f64(i32(u32(exponent)) - select(1023, 1087, is_tiny)) * 0.6931471805599453 + log1p_near_zero_f64(significand - 1.0);
}

// for f32
fn log1p_f32(a: f32) -> f32 { return select(log(1.0 + a), log1p_near_zero_f32(a), abs(a) < 0.29); }

// for f64
fn log1p_f64(a: f64) -> f64 { return select(log_f64(1.0 + a), log1p_near_zero_f64(a), abs(a) < 0.29); }

// for f32
fn log2_f32(a: f32) -> f32 {
  return select(log2(a), log1p_near_zero_f32(a - 1.0) * 1.44269504, abs(a - 1.0) < 0.29);
}

// for f64
fn log2_f64(a: f64) -> f64 {
  let result = log_f64(a) * 1.4426950408889634;
  let is_power = (bitcast<u64>(a) << 12u) == 0lu;
  return select(result, round(result), is_power);
}

// for f32 f64
fn log10_$T(a: $T) -> $T { return log2_$T(a) * 0.30102999566398120; }

// for f32 f64
fn sigmoid_$T(a: $T) -> $T { return 1.0 / (1.0 + exp_$T(-a)); }

// for f32
fn tanh_f32(a: f32) -> f32 {
  let z = a * a;
  let small = 1.0 + z * (-0.333332828 + z * (0.133316796 + z * (-0.0537679835 + z * (0.0207513491 - z * 0.00584964391))));
  return select(copysign_f32(1.0 - 2.0 / (exp(2.0 * abs(a)) + 1.0), a), a * small, z < 0.36);
}

// for f64
fn tanh_f64(a: f64) -> f64 {
  let decayed = expm1_f64(-2.0 * abs(a));
  return copysign_f64(decayed / (decayed + 2.0), a);
}

// for f32
fn erf_f32(a: f32) -> f32 {
  // Interpolants at Chebyshev points: of erf(x) / x below 1, and of log2(erfc(x)) from 1 to 4.
  let z = a * a;
  let tail = 0.00518908742 + z * (-0.000801686429 + z * 7.87587508e-05);
  let small = 1.12837917 + z * (-0.376126267 + z * (0.112835947 + z * (-0.026854212 + z * tail)));
  let t = min(abs(a), 4.0) - 1.0;
  let far = 0.0145392037 + t * (-0.00296372981 + t * (0.000462008037 + t * (-4.75524286e-05 + t * 2.36191028e-06)));
  let large = 1.0 - exp2(-2.66841669 + t * (-3.80722561 + t * (-1.21634303 + t * (-0.0599811144 + t * far))));
  return select(a * small, copysign_f32(large, a), z >= 1.0 && !isnan_f32(a));
}

// for f64
fn erf_f64(a: f64) -> f64 {
  if (isnan_f64(a)) { return a; }
  if (abs(a) >= 6.0) { return copysign_f64(1.0, a); }
  // A series whose terms all have one sign.
  var term = a;
  var total = a;
  for (var n = 3u; abs(term) > 1e-17 * abs(total); n += 2u) {
    term *= 2.0 * a * a / f64(n);
    total += term;
  }
  return clamp(1.1283791670955126 * exp_f64(-a * a) * total, -1.0, 1.0);
}

// for f32 f64
fn sine_in_quadrant_$T(x: $T, quadrant: u32) -> $T {
  let z = x * x;
  let result = select(x * $SINE_SERIES, $COSINE_SERIES, (quadrant & 1u) != 0u);
  return select(result, -result, (quadrant & 2u) != 0u);
}

// for u32
fn high_product_u32(a: u32, b: u32) -> u32 {
  let cross = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  return (a >> 16u) * (b >> 16u) + (cross >> 16u) + (((a & 0xffffu) * (b >> 16u) + (cross & 0xffffu)) >> 16u);
}

// for f32 f64
fn turn_bits_$T(first: u32) -> u32 {
  // 32 bits of 1 / (2 pi), from the one that is `first` - 31 places after the point.
  var words = array($TURN_WORDS);
  return (words[first >> 5u] << (first & 31u)) | ((words[(first >> 5u) + 1u] >> 1u) >> (31u - (first & 31u)));
}

// for f32
fn shifted_sine_f32(size: f32, quadrants: u32) -> f32 {
  let k = round(size * 0.63661977);
  var x = fma(k, -7.549789954891882e-08, less_multiple_f32(less_multiple_f32(size, k, 1.5703125), k, 0.0004837512969970703));
  var quadrant = u32(k);
  if (size > 8192.0) {
    // The fraction of a turn, in fixed point.
    let bits = bitcast<u32>(size);
    let first = (bits >> 23u) - 118u;
    let significand = (bits & 0x7fffffu) | 0x800000u;
    let turn = significand * turn_bits_f32(first) + high_product_u32(significand, turn_bits_f32(first + 32u));
    quadrant = (turn + 0x20000000u) >> 30u;
    x = f32(bitcast<i32>(turn - (quadrant << 30u))) * 1.4629180792671596e-09;
  }
  return select($NAN, sine_in_quadrant_f32(x, quadrant + quadrants), is_finite_f32(size));
}

// for f64
fn shifted_sine_f64(size: f64, quadrants: u32) -> f64 {
  let k = floor(size * 0.6366197723675814 + 0.5);
  let coarse = less_multiple_f64(less_multiple_f64(size, k, 1.570796251296997), k, 7.549789415861596e-08);
  var x = fma(k, -3.2820035428735005e-22, less_multiple_f64(coarse, k, 5.390302529957765e-15));
  var quadrant = u32(k);
  if (size > 1048576.0) {
    // The fraction of a turn in fixed point, a word at a time from the least significant.
    let bits = bitcast<u64>(size);
    let first = u32(bits >> 52u) - 1043u;
    let low = bits & 0xfffffffflu;
    let high = ((bits >> 32u) & 0xffffflu) | 0x100000lu;
    var carry = 0lu;
    var upper = 0lu;
    var lower = 0lu;
    for (var word = 0u; word < 6u; word++) {
      let factor = u64(turn_bits_f64(first + 160u - 32u * word));
      let total = low * factor + (carry & 0xfffffffflu);
      carry = high * factor + (carry >> 32u) + (total >> 32u);
      lower = (lower >> 32u) | (upper << 32u);
      upper = (upper >> 32u) | (total << 32u);
    }
    quadrant = u32((upper + 0x2000000000000000lu) >> 62u);
    let rest = f64(bitcast<i64>(upper - (u64(quadrant) << 62u))) + f64(lower >> 11u) * 1.1102230246251565e-16;
    x = hide_f64(rest) * 3.4061215800865545e-19;
  }
  return select($NAN, sine_in_quadrant_f64(x, quadrant + quadrants), is_finite_f64(size));
}

// for f32 f64
fn sin_$T(a: $T) -> $T { return shifted_sine_$T(abs(a), select(0u, 2u, is_negative_$T(a))); }

// for f32 f64
fn cos_$T(a: $T) -> $T { return shifted_sine_$T(abs(a), 1u); }

// for f32 f64
fn atan2_$T(y: $T, x: $T) -> $T {
  let low = min(abs(x), abs(y));
  let high = max(abs(x), abs(y));
  let ratio = select(select(low / high, 1.0, low == high), 0.0, low == 0.0);
  let is_steep = ratio > 0.41421356;
  let s = select(ratio, (ratio - 1.0) / (ratio + 1.0), is_steep);
  let z = s * s;
  var angle = s * $ATAN_SERIES + $T(is_steep) * 0.7853981633974483;
  angle = select(angle, 1.5707963267948966 - angle, abs(y) > abs(x));
  angle = select(angle, 3.141592653589793 - angle, is_negative_$T(x));
  return select(copysign_$T(angle, y), $NAN, isnan_$T(x) || isnan_$T(y));
}

// for i32 i64
fn truncdiv_$T(a: $T, b: $T) -> $T { return select(a / select(b, 1, b == 0 || b == -1), a * b, b == 0 || b == -1); }

// for i32 i64
fn fmod_$T(a: $T, b: $T) -> $T { return select(a - truncdiv_$T(a, b) * b, 0, b == 0); }

// for i32 i64
fn floordiv_$T(a: $T, b: $T) -> $T { return truncdiv_$T(a, b) - select($T(0), $T(1), fmod_$T(a, b) != 0 && (a ^ b) < 0); }

// for i32 i64
fn mod_$T(a: $T, b: $T) -> $T { return select(a - floordiv_$T(a, b) * b, 0, b == 0); }

// for u32 u64
fn floordiv_$T(a: $T, b: $T) -> $T { return select(a / max(b, 1), 0, b == 0); }

// for u32 u64
fn mod_$T(a: $T, b: $T) -> $T { return a % max(b, 1); }

// for i32 i64 u32 u64
fn sign_$T(a: $T) -> $T { return select(min(a, $T(1)), ~$T(0), a < 0); }

// for i32 i64 u32 u64
fn lshift_$T(a: $T, b: $T) -> $T { return select(0, a << (u32($U(b)) & ($WIDTH - 1)), $U(b) < $WIDTH); }

// for i32 i64
fn rshift_$T(a: $T, b: $T) -> $T { return a >> u32(min($U(b), $U($WIDTH - 1))); }

// for u32 u64
fn rshift_$T(a: $T, b: $T) -> $T { return select(0, a >> (u32(b) & ($WIDTH - 1)), b < $WIDTH); }

// for i32 i64 u32 u64
fn pow_$T(a: $T, b: $T) -> $T {
  if (b < 0) { return select(0, select(1, a, (b & 1) != 0), abs(a) == 1); }
  var result = $T(1);
  var power = a;
  for (var left = b; left != 0; left >>= 1u) {
    result *= select(1, power, (left & 1) != 0);
    power *= power;
  }
  return result;
}

// for i64 u64
fn halves_$T(a: $T) -> vec2u { return vec2u(u32(u64(a)), u32(u64(a) >> 32u)); }

// for pair
fn add_pair(a: vec2u, b: vec2u) -> vec2u { return a + b + vec2u(0u, u32(a.x + b.x < a.x)); }

// for pair
fn sub_pair(a: vec2u, b: vec2u) -> vec2u { return a - b - vec2u(0u, u32(a.x < b.x)); }

// for pair
fn mul_pair(a: vec2u, b: vec2u) -> vec2u { return vec2u(a.x * b.x, high_product_u32(a.x, b.x) + a.x * b.y + a.y * b.x); }

// for pair
fn lt_pair(a: vec2u, b: vec2u) -> bool { return select(i32(a.y) < i32(b.y), a.x < b.x, a.y == b.y); }

// for pair
fn float_from_pair(a: vec2u) -> f32 {
  let is_negative = i32(a.y) < 0;
  let size = select(a, sub_pair(vec2u(), a), is_negative);
  return (f32(size.y) * 4294967296.0 + f32(size.x)) * select(1.0, -1.0, is_negative);
}
