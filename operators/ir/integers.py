"""Arithmetic on sizes."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def largest_divisor(number: int, limit: int) -> int:
    return next((divisor for divisor in range(min(number, limit), 1, -1) if number % divisor == 0), 1)
