// exp, log, pow, sin and cos, with the same bits on every machine.
//
// IEEE 754 fixes the result of +, -, *, / and sqrt to the last bit, but not that of these functions. Each C library
// rounds them in its own way, and some pick their code by the processor. So whatever can reach a weight calls the
// versions here, which are made of the fixed operations alone. (floor, frexp and ldexp are fixed too.)
//
// Each one moves its argument close to zero, where a few terms of a Taylor series are enough. They work in double, to
// within a few units in its last place, so a result that is rounded to fp32 is nearly always the nearest one.
#pragma once

#include <array>
#include <cmath>
#include <numbers>

namespace portable {

// coefficient(0) + coefficient(1) x + coefficient(2) x^2 + ..., by Horner's rule. The compiler works out the table.
template <int terms, double (*coefficient)(int)>
double series(double x) {
  static constexpr auto table = [] {
    std::array<double, terms> values{};
    for (int n = 0; n < terms; ++n) values[n] = coefficient(n);
    return values;
  }();
  double sum = 0;
  for (int n = terms - 1; n >= 0; --n) sum = sum * x + table[n];
  return sum;
}

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }
constexpr double exp_coefficient(int n) { return 1 / factorial(n); }
constexpr double cos_coefficient(int n) { return 1 / factorial(2 * n); }
constexpr double sin_coefficient(int n) { return 1 / factorial(2 * n + 1); }
constexpr double atanh_coefficient(int n) { return 1.0 / (2 * n + 1); }

// Write x = n ln 2 + r, with n whole and |r| <= ln 2 / 2. Then exp(x) = 2^n exp(r).
inline double exp(double x) {
  if (std::isnan(x)) return x;
  if (std::fabs(x) > 750) return x < 0 ? 0 : INFINITY;
  const double n = std::floor(x * std::numbers::log2e + 0.5);
  const double r = (x - n * 0x1.62e42fep-1) - n * 0x1.f473de6af278fp-30;  // ln 2 in two parts; the first is short.
  return std::ldexp(series<14, exp_coefficient>(r), static_cast<int>(n));
}

// Write x = 2^n m, with m close to 1. Then log(x) = n ln 2 + 2 atanh(s), where s = (m - 1) / (m + 1).
inline double log(double x) {
  if (x == 0) return -INFINITY;
  if (x < 0) return NAN;
  if (!std::isfinite(x)) return x;
  int n = 0;
  double m = std::frexp(x, &n);
  const int doubled = m < std::numbers::sqrt2 / 2;
  m *= 1 + doubled;
  const double s = (m - 1) / (m + 1);
  return (n - doubled) * std::numbers::ln2 + 2 * s * series<11, atanh_coefficient>(s * s);
}

// For a base that is not negative. The error grows with the logarithm of the result, to 2e-13 at the ends of the range.
inline double pow(double base, double exponent) { return exponent == 0 ? 1 : exp(exponent * log(base)); }

// sin(x + quarters * pi / 2). Write x = n pi / 2 + r. Each quarter turn leads one on in: sin, cos, -sin, -cos.
inline double turned_sin(double x, int quarters) {
  const double n = std::floor(x * (2 * std::numbers::inv_pi) + 0.5);
  // pi / 2 in three parts. The first two are so short that their products with n are exact while |x| < 1e9.
  const double r = ((x - n * 0x1.921fb4p0) - n * 0x1.4442dp-24) - n * 0x1.8469898cc5170p-48;
  const double quarter = (n + quarters) - 4 * std::floor((n + quarters) / 4);
  const double sin_r = r * series<9, sin_coefficient>(-r * r), cos_r = series<9, cos_coefficient>(-r * r);
  const double value = quarter == 0 || quarter == 2 ? sin_r : cos_r;
  return quarter < 2 ? value : -value;
}
inline double sin(double x) { return turned_sin(x, 0); }
inline double cos(double x) { return turned_sin(x, 1); }

}  // namespace portable
